import click

from vrammon.cli.choosing import choose, pick_options
from vrammon.cli.common import Here, json_option, print_json, remark, works_here
from vrammon.launch import advice
from vrammon.values.launches import Request


@click.command("pick")
@pick_options(evicts=False)
@json_option
@works_here(snapshots=True)
def command(
    here: Here, vendor: str | None, gpu: tuple[str, ...], need: int, count: int, engine: str | None, as_json: bool
) -> None:
    """Print the index of the best device for a launch. This evicts nothing."""
    choice = choose(here, vendor, gpu, Request(need=need, count=count, who="pick"))
    remark(*advice.before_launch(choice.grants, engine))
    if not as_json:
        click.echo(",".join(str(grant.device.index) for grant in choice.grants))
        return
    devices = [
        {
            "index": grant.device.index,
            "id": grant.device.gpu,
            "uuid": grant.device.uuid,
            "available": grant.available,
            "total": grant.total,
        }
        for grant in choice.grants
    ]
    answer = {"vendor": choice.grants[0].device.vendor, "devices": devices, "env": choice.masks}
    print_json(answer | ({"gpu_memory_utilization": advice.largest_fraction(choice.grants)} if engine else {}))
