import click

from vrammon.cli.common import NO, Here, json_option, print_json, works_here

KINDS = {True: "Unified memory", False: "Discrete", None: "Not classified"}


@click.command("doctor")
@click.option("--send-test", is_flag=True, help="Send a test to each notify and webhook hook.")
@json_option
@works_here(snapshots=True)
def command(here: Here, send_test: bool, as_json: bool) -> None:
    """Explain each GPU, and find what is wrong with the set-up."""
    from vrammon.cli.screen import Screen
    from vrammon.doctor.diagnosis import diagnose

    diagnosis = diagnose(here.files, here.settings, send_test=send_test)
    if as_json:
        print_json(diagnosis)
        raise SystemExit(NO if diagnosis.findings else 0)
    screen = Screen()
    for gpu in diagnosis.gpus:
        screen.line((gpu.name, "bold"), f"  {gpu.id}")
        for note in (f"{KINDS[gpu.unified]}: {gpu.evidence}.", *gpu.notes):
            screen.paragraph(note, 2)
        screen.line()
    for hook in diagnosis.tests_sent:
        screen.line(f"Sent a test to {hook}.")
    if send_test and not any(hook.webhook or hook.notify for hook in here.settings.hooks):
        screen.line("No test was sent: no hook has `notify` or `webhook`.")
    for finding in diagnosis.findings:
        screen.line((f"Needs attention: {finding.subject}", "bold yellow"))
        remedy, *to_copy = finding.remedy.split("\n")
        screen.paragraph(finding.problem, 2)
        screen.paragraph(f"Remedy: {remedy}", 2)
        for line in to_copy:
            screen.verbatim(line)  # an indent would be pasted too
        screen.line()
    if diagnosis.findings:
        raise SystemExit(NO)
    screen.line(("Nothing needs attention.", "green"))
