"""Runs every check."""

from msgspec import Struct

from vrammon.control.client import DaemonError, ask_daemon
from vrammon.control.messages import AskStatus
from vrammon.doctor import machine_checks, server_checks
from vrammon.doctor.calls import send_tests, unreadable_notify_urls
from vrammon.doctor.examination import examine
from vrammon.doctor.explanations import Explanation, explain
from vrammon.doctor.finding import Finding
from vrammon.doctor.host_names import refused_host_names
from vrammon.doctor.permission_checks import permission
from vrammon.doctor.setting_checks import idle_settings
from vrammon.machine.files import Files
from vrammon.settings import Settings


class Diagnosis(Struct, frozen=True):
    kernel: str | None
    gpus: list[Explanation]
    findings: list[Finding]
    tests_sent: list[str]


def diagnose(files: Files, settings: Settings, *, send_test: bool = False) -> Diagnosis:
    exam, findings = examine(files, settings), []
    try:
        # What matters is what the daemon may read, not what this user may.
        if files.is_live and (done := ask_daemon(settings, AskStatus(files.root))) and done.status:
            exam = exam._replace(status=done.status, hidden_processes=done.hidden_processes)
    except DaemonError as error:
        findings.append(Finding("the daemon", "Commands cannot use it.", f"{str(error)[0].upper()}{str(error)[1:]}."))
    findings += [finding for check in (*machine_checks.CHECKS, *server_checks.CHECKS) for finding in check(exam)]
    findings += permission(exam)
    findings += refused_host_names(exam)
    findings += idle_settings(settings)
    sent, unsent = send_tests(settings) if send_test else ([], list(unreadable_notify_urls(settings)))
    return Diagnosis(exam.facts.kernel, [explain(gpu) for gpu in exam.view.measures], findings + unsent, sent)
