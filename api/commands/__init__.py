"""The `deg` and `deg-compile` commands. Each imports only what it needs, since start-up is part of a build's time."""


def main() -> None:
    import click

    from deg.commands.bench import bench
    from deg.commands.check import check
    from deg.commands.common import HELP, run_command
    from deg.commands.devices import devices

    summary = "Checks and times kernels on the backends present. To write their code out, use deg-compile."
    group = click.Group("deg", [check, bench, devices], help=summary, context_settings=HELP)
    run_command(click.version_option(package_name="deg-compile")(group))


def compile_main() -> None:
    from deg.commands.common import run_command
    from deg.commands.compile import compile_specs

    run_command(compile_specs)
