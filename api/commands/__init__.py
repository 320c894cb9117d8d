"""The `deg` and `deg-compile` commands. Each imports only what it needs, since start-up is part of a build's time."""

import gc


def main() -> None:
    import click

    from deg.commands.bench import bench
    from deg.commands.check import check
    from deg.commands.common import HELP, run_command
    from deg.commands.devices import devices
    from deg.commands.tune import tune

    summary = "Checks and times kernels on the backends present. To write their code out, use deg-compile."
    group = click.Group("deg", [check, bench, tune, devices], help=summary, context_settings=HELP)
    run_command(click.version_option(package_name="deg-compile")(group))


def compile_main() -> None:
    gc.set_threshold(
        200_000
    )  # the compiler makes many small objects and few cycles; collecting took a sixth of a build
    from deg.commands.common import run_command
    from deg.commands.compile import compile_specs

    run_command(compile_specs)
