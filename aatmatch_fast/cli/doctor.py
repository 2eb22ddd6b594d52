"""`aatmatch doctor`."""

from typer import Exit

from aatmatch_fast import terminal
from aatmatch_fast.cli import hints
from aatmatch_fast.cli.flags import Device


def doctor(device: Device = "auto") -> None:
    """Describe the build and the device, and check every op against its reference there."""
    from aatmatch_fast import hardware
    from aatmatch_fast.doctor import describe
    from aatmatch_fast.training.kernel_checks import examine

    chosen = hardware.find_device(device)
    for name, fact in describe(chosen).items():
        print(f"{name:<22}{fact}")
    print()
    passed = True
    for finding in examine(chosen):
        print(f"{finding.op:<22}{finding.verdict}: {finding.detail}", flush=True)
        passed &= finding.verdict != "FAILED"
    if not passed:
        hints.next_step("report this output. Until then, train with --backend reference or --device cpu.")
        raise Exit(1)
    hints.next_step(f"try a run: {terminal.command('train', 'digits')}")
