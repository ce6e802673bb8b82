"""Terminal input and output: flag types, progress lines, one-line errors and signals."""

import argparse
import io
import math
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn


class UserError(Exception):
    """An error that the user can fix. A command prints it as one line, with no traceback."""


class FlagError(UserError):
    """An error in the command line itself."""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise FlagError(message)


def make_range_validator(
    number_type: type, low: float, high: float = math.inf, *, exclude_low: bool = False
) -> Callable[[str], float]:
    """An argparse type for numbers in [low, high)."""
    expected = "an integer" if number_type is int else "a number"
    expected += f" above {low}" if exclude_low else f" of at least {low}"
    if high < math.inf:
        expected += f" and below {high:,}"

    def parse_number(text: str) -> float:
        try:
            value = number_type(text)
        except ValueError:
            value = math.nan
        if not low <= value < high or (exclude_low and value == low):
            raise argparse.ArgumentTypeError(f"must be {expected}, not {text}")
        return value

    return parse_number


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Wraps a whole command, and turns expected failures into a message and an exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a path may not fit the encoding
    try:
        yield
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (UserError, OSError) as error:
        print_progress("")
        print(f"error: {format_error(error)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, FlagError) else 1)
    except KeyboardInterrupt:
        print_progress("")
        sys.exit(130)


@contextmanager
def handle_termination_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP raise KeyboardInterrupt, as SIGINT does. A second signal is ignored."""
    previous_handlers: dict = {}

    def raise_interrupt(*_: object) -> None:
        for number in previous_handlers:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    if threading.current_thread() is threading.main_thread():  # no other thread gets signals
        for number in signal.Signals:
            is_termination = number.name in ("SIGINT", "SIGTERM", "SIGHUP")
            if is_termination and signal.getsignal(number) not in (signal.SIG_IGN, None):  # nohup
                previous_handlers[number] = signal.signal(number, raise_interrupt)
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def is_rank_zero() -> bool:
    """Under torchrun, only the first process prints and writes."""
    return os.environ.get("RANK", "0") == "0"


def print_rank_zero(line: str) -> None:
    if is_rank_zero():
        print_progress("")
        print(line, flush=True)


def print_note(text: str) -> None:
    print_rank_zero(f"note    {text}")


def print_progress(line: str) -> None:
    """Show a line until the next one overwrites it. Pipes and files never get it."""
    is_notebook = hasattr(sys.stdout, "set_parent")
    if (sys.stdout.isatty() or is_notebook) and is_rank_zero():
        columns = shutil.get_terminal_size().columns - 1
        print(f"\r{line[:columns]:{columns}}", end="\r", flush=True)


def format_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def format_list(items: list[str], max_items: int = 10) -> str:
    suffix = f", and {len(items) - max_items} more" if len(items) > max_items else ""
    return ", ".join(items[:max_items]) + suffix
