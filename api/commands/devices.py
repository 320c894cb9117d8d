"""`deg devices`, and the choice of backends for the other commands."""

import json
from collections.abc import Sequence

import click

from deg.backends.build import profiles
from deg.commands.common import print_table
from deg.runtime import discovery
from deg.runtime.device import Device

backend_option = click.option(
    "-b",
    "--backend",
    "backends",
    type=click.Choice(discovery.BACKENDS),
    multiple=True,
    help="Only this backend. Repeatable.",
)


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Describes the devices, for `deg-compile --target FILE`.")
def devices(as_json: bool) -> None:
    """Lists the backends, with what each runs on or what it lacks."""
    if as_json:
        found = discovery.survey()
        document = profiles.describe({one.name: one.device.target for one in found if one.device})
        print(json.dumps(document | {"missing": {one.name: one.problem for one in found if not one.device}}, indent=1))
        return
    rows = [
        [name, "found", f"{device.description}\n{_abilities(device)}".strip()] if device else [name, "missing", problem]
        for name, device, problem in ((one.name, one.device, one.problem) for one in discovery.survey())
    ]
    print_table(["backend", "status", "device"], rows)
    print(f"\nCalls on host arrays go to {discovery.device().name}.")


def backends_to_use(named: Sequence[str]) -> list[str]:
    """Those named, which must all be present. With none, all that can run generated code, or else the reference."""
    if named:
        chosen = [discovery.device(name) for name in dict.fromkeys(named)]
    else:
        chosen = []
        for one in discovery.survey():
            if one.device and (one.device.software or not one.device.drawback):
                chosen.append(one.device)
            else:
                click.echo(f"{one.name} is left out: {one.device.drawback if one.device else one.problem}", err=True)
        chosen = [one for one in chosen if one.name != "reference"] or chosen
    for device in chosen:
        click.echo(f"{device.name}: {device.description}", err=True)
    return [device.name for device in chosen]


def _abilities(device: Device) -> str:
    target = device.target
    if device.name == "reference":
        return ""
    facts = [f"{device.drawback}, so it is used only when asked for by name"] * bool(device.drawback)
    if target.is_shader:
        halves = ", ".join(dict.fromkeys(shape.dtype for shape in target.matrices))
        facts.append(f"subgroups of {target.subgroup} or more" if target.subgroup else "no subgroups")
        facts.append(f"matrix units for {halves}" if halves else "no matrix units")
        facts.append(f"{target.max_buffers} bindings of {target.binding_bytes // 2**20} MiB")
    return "; ".join([*facts, "f64" if target.f64 else "no f64"])
