"""The command line's options. Heavy libraries are imported only once a command runs."""

import atexit
import gc
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

import click

from dask_stability import __version__
from dask_stability.cli.advice import OPTIONS, TableError, in_own_words
from dask_stability.errors import StabilityError, StabilityWarning

Command = Callable[..., None]
_LONGEST_ERROR = 700  # characters; some libraries put a whole table into their message
#: The library's arguments that an option of another name sets.
_OWN_NAMES = {"random_state": "seed", "class_label": "event", "param_grid": "grid"}
_OWN_NAMES |= {"y": "target", "y_train": "target", "thresholds": "threshold"}
_NO_OPTIONS = {"X": "the table", "X_train": "the table", "open_predictions": "the report command"}
_NO_OPTIONS |= {"stability_curve": "the size command", "required_sample_size": "--mape"}
_INTERRUPTED = 128 + signal.SIGINT  # the exit code that shells give


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Imports make many objects and no garbage; searching them takes a fifth of a short command."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _commands(module: str) -> ModuleType:
    """Import a command's code, and note its options for the messages that it may give."""
    options = {p.name or "": p.opts[0] for p in click.get_current_context().command.params}
    options = {name: option for name, option in options.items() if option.startswith("--")}
    aliases = {name: options[own] for name, own in _OWN_NAMES.items() if own in options}
    OPTIONS.clear()
    OPTIONS.update(aliases | options | _NO_OPTIONS)
    with _without_collecting():
        return import_module(f"dask_stability.cli.{module}")


def _with_options(command: Command, options: list[Any]) -> Command:
    """Decorators apply from the last up, and help is to list the options in this order."""
    for option in reversed(options):
        command = option(command)
    return command


def _table_options(command: Command) -> Command:
    many: dict[str, Any] = {"multiple": True, "metavar": "COLS"}
    options = [
        click.argument("table", type=click.Path(exists=True, dir_okay=False)),
        click.option("--target", required=True, metavar="COL", help="The outcome column."),
        click.option("--features", **many, help="The predictors, comma-separated [all others]."),
        click.option("--drop", **many, help="Columns to leave out."),
        click.option(
            "--categorical", **many, help="Columns to take as categories, however they look."
        ),
        click.option("--id", metavar="COL", help="A column that labels the rows; no predictor."),
        click.option("--groups", metavar="COL", help="A column of clusters, which are kept whole."),
        click.option(
            "--task",
            type=click.Choice(["continuous", "categorical"]),
            help="Needed if the model and target leave it open.",
        ),
        click.option("--sep", help="The field separator [detected]."),
        click.option("--decimal", default=".", show_default=True, help="The decimal mark."),
        click.option("--thousands", help="The thousands separator, if any."),
        click.option("--encoding", default="utf-8-sig", help="Such as cp1252 or utf-16 [UTF-8]."),
        click.option(
            "--skip-rows", type=click.IntRange(0), default=0, help="Lines above the header."
        ),
        click.option(
            "--header/--no-header",
            default=None,
            help="Whether the first row holds names. Without them, columns are V1, V2, ...",
        ),
        click.option("--sheet", metavar="NAME", help="A workbook's sheet [the first visible]."),
        click.option(
            "--na-values", multiple=True, metavar="TEXT", help="More text that means missing."
        ),
        click.option(
            "--not-na", multiple=True, metavar="TEXT", help="A mark, such as NA, that is a value."
        ),
        click.option(
            "--store",
            metavar="PATH",
            help="A folder or URL for the predictions; repeat the command to resume.",
        ),
        click.option("--seed", type=click.IntRange(0), help="[the store's, or a new one]"),
        click.option(
            "--scheduler", metavar="ADDRESS", help="A Dask scheduler [this machine's cores]."
        ),
        click.option(
            "--report", type=click.Path(dir_okay=False), help="Also write this HTML page."
        ),
        click.option("--json", "as_json", is_flag=True, help="Print only JSON on standard output."),
    ]
    return _with_options(command, options)


def _model_options(command: Command) -> Command:
    """The options of the commands that refit a whole model, which include the table's."""
    options: list[Any] = [
        click.option(
            "--model",
            required=True,
            help="logistic, cox, ridge, lasso, tree, forest, boosting, module:factory or "
            "file.py:factory.",
        ),
        _table_options,
        click.option(
            "--event", metavar="CLASS", help="The class that risks and net benefit are about."
        ),
        click.option(
            "--time",
            metavar="COL",
            help="Each row's follow-up; --target then says if it ended in the event.",
        ),
        click.option(
            "--censored",
            "censorings",
            multiple=True,
            metavar="VALUE",
            help="With --time: a value of --target that is censoring; repeat it for each. Any "
            "other value but the event is a competing event.",
        ),
        click.option(
            "--horizon",
            type=float,
            multiple=True,
            help="With --time: the risk of the event by then. In audit, it can be repeated.",
        ),
        click.option(
            "--strata", multiple=True, metavar="COLS", help="Columns whose groups keep their sizes."
        ),
        click.option(
            "--on-error",
            type=click.Choice(["raise", "skip"]),
            default="raise",
            help="Whether a failed refit ends the run, or is counted and left out.",
        ),
    ]
    return _with_options(command, options)


_out_of_bag_option = click.option(
    "--out-of-bag/--no-out-of-bag",
    default=None,
    callback=lambda _context, _option, given: "auto" if given is None else given,
    help="Whether each row counts only the refits that left it out [if the model memorises].",
)
_mape_option = click.option(
    "--mape",
    type=click.FloatRange(0, min_open=True),
    help="Find the rows for this MAPE, such as 0.02 for two percentage points of risk.",
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__)
def cli() -> None:
    """How stable are a model's predictions, and how good is an ensemble at every size?"""


@cli.command()
def demo() -> None:
    """Audit a breast cancer model; write demo.zarr and demo.html here."""
    with _without_collecting():  # it goes on importing to the end, and its data are few
        _commands("audit").demo()


@cli.command()
@_model_options
@click.option(
    "--n-refits", "--n-bootstrap", type=int, default=200, show_default=True, help="How many refits."
)
@click.option(
    "--test",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False),
    help="A table of new rows with the same columns, to score the model on; repeat it for each.",
)
@click.option(
    "--sites", metavar="COL", help="A column of sites, each left out in turn; no predictor."
)
@click.option(
    "--cv",
    metavar="FOLDS",
    default="auto",
    help="The folds that scores come from: auto, none, a number, or time or time:N, which test "
    "later rows or --groups by earlier ones [auto: folds if the model needs them].",
)
@click.option(
    "--by",
    multiple=True,
    metavar="COLS",
    help="Also give figures by subgroup; several columns are crossed.",
)
@click.option("--threshold", type=float, help="A decision threshold, such as 0.1 for a 10% risk.")
@click.option(
    "--record/--no-record",
    default=None,
    help="Whether a preset keeps each refit's coefficients, importances or splits, which in a "
    "store can reveal every row's predictors [only without --store].",
)
@click.option(
    "--resampling",
    metavar="KIND",
    default="auto",
    help="bootstrap; or halves, with no copies of a row [halves if copies would mislead].",
)
@_out_of_bag_option
def audit(**options: Any) -> None:
    """Audit a model's predictions on TABLE (CSV, TSV, .xlsx, Parquet, Stata, SAS or SPSS)."""
    _commands("audit").audit(**options)


@cli.command()
@_model_options
@_mape_option
@click.option("--sizes", metavar="A,B", help="Rows to train on [four, up to 0.4 of the table].")
@click.option(
    "--n-pairs", type=int, default=50, show_default=True, help="Pairs of fits at each size."
)
def size(**options: Any) -> None:
    """Find how many rows like those of TABLE would steady a model."""
    _commands("size").size(**options)


@cli.command()
@click.option(
    "--model",
    required=True,
    help="forest, extra-trees; tree, ridge or lasso to bag; module:factory or file.py:factory.",
)
@_table_options
@click.option(
    "--grid", multiple=True, metavar="NAME=A,B", help="Values to try; repeat for each parameter."
)
@click.option(
    "--cv", default="auto", show_default=True, help="auto, ecv, gcv, cgcv or a number of folds."
)
@click.option(
    "--scoring",
    metavar="NAME",
    help="A scikit-learn scorer, such as neg_log_loss or roc_auc [squared error].",
)
@click.option(
    "--n-estimators",
    type=int,
    help="Members to fit per candidate, without --scoring [100, or your ensemble's].",
)
@click.option(
    "--max-estimators",
    type=int,
    default=500,
    show_default=True,
    help="The largest size to consider.",
)
@click.option(
    "--tol",
    type=float,
    default=0.01,
    show_default=True,
    help="The share of the score to give up for fewer members.",
)
@click.option("--event", metavar="CLASS", help="The class that a score such as f1 is about.")
def tune(**options: Any) -> None:
    """Choose an ensemble's settings and size on TABLE."""
    _commands("tune").tune(**options)


@cli.command()
@click.argument("store")
@click.option(
    "--verify", is_flag=True, help="Read every chunk and check it; exit with 1 on damage."
)
def status(store: str, verify: bool) -> None:
    """Show the progress, failures and size of STORE."""
    _commands("stores").status(store, verify)


@cli.command()
@click.argument("store")
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False), help="[the store's name, with .html]"
)
@click.option("--partial", is_flag=True, help="Report on an unfinished run.")
@click.option("--class-label", help="The event [the store's].")
@click.option("--threshold", type=float, help="The decision threshold to plot.")
@_mape_option
@_out_of_bag_option
def report(**options: Any) -> None:
    """Write an HTML page about STORE."""
    _commands("stores").report(**options)


def _one_line(text: Any) -> str:
    return " ".join(str(text).split())


def _own(problem: Any) -> str:
    """Only the library's own messages name its arguments."""
    is_ours = isinstance(problem, StabilityError | StabilityWarning)
    return in_own_words(_one_line(problem)) if is_ours else _one_line(problem)


def main() -> None:
    """Run a command; any error becomes a short message and a non-zero exit code."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a batch system's way to ask
    atexit.register(gc.freeze)  # the interpreter would search every object on its way out
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {_own(message)}\n"
    try:
        sys.exit(cli(standalone_mode=False))
    except click.Abort:
        click.echo("Interrupted. With --store, the same command carries on from here.", err=True)
        sys.exit(_INTERRUPTED)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        click.echo(f"Error: {_one_line(error.format_message())}", err=True)
        sys.exit(error.exit_code)
    except TableError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(1)
    except Exception as error:
        kind = "" if isinstance(error, StabilityError | OSError) else f"{type(error).__name__}: "
        text = _own(error)
        click.echo(f"Error: {kind}{text[:_LONGEST_ERROR]}", err=True)
        sys.exit(1)
