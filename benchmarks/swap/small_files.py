"""The cases of a small file that has a `kernel` and a `launch(rn)`."""

import functools
from pathlib import Path
from typing import Any

from swap.cases import Case, Inputs
from swap.launches import Caught, intercepting
from swap.modules import import_file


@functools.cache
def _module(path: Path) -> Any:
    return import_file(path, f"small_{path.stem}")


def _launch(path: Path, inputs: Inputs) -> None:
    _module(path).launch(inputs.randn)


def cases_in(path: Path) -> list[Case]:
    call, name = functools.partial(_launch, path), _module(path).kernel.__name__
    launches: list[Caught] = []
    with intercepting(launches.append):
        call(Inputs("cpu", filled=False))
    count = sum(launch.name == name for launch in launches)
    return [Case(f"{path.stem}-{number}", call, name, skip=number) for number in range(count)]
