"""`tenuto bench`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tenuto.api.display import Display
from tenuto.cli.layout import print_report
from tenuto.cli.options import ApiKey, Json, option, with_load_options
from tenuto.core.files import read_text
from tenuto.core.options import LoadOptions

if TYPE_CHECKING:
    from tenuto.diagnose.bench.suite import Comparison


def _count(help_text: str, least: int = 0) -> Any:
    return option("N", help_text, min=least)


@with_load_options.without("prompt_cache")
def command(
    model: Annotated[str, Argument(help="A model's name, path or URL.")],
    rounds: Annotated[int, _count("Alternating runs of each row.", least=1)] = 3,
    prompt: Annotated[int, _count("Tokens of the long prompt. 0 leaves it out.")] = 512,
    generate: Annotated[int, _count("Tokens to generate in each run. 0 leaves it out.")] = 64,
    depth: Annotated[int, _count("Also generate after this many tokens.")] = 0,
    perplexity: Annotated[
        str | None, option("FILE", "Also measure perplexity on this text.")
    ] = None,
    windows: Annotated[int | None, _count("Use only this many windows of the text.", 1)] = None,
    stock: Annotated[bool, Option(help="Compare with llama.cpp's own kernels.")] = True,
    clients: Annotated[int, _count("Instead, time so many conversations at once.")] = 0,
    against: Annotated[
        str | None, option("URL", "Instead, compare with a server that has MODEL too.")
    ] = None,
    api_key: ApiKey = None,
    *,
    load_options: LoadOptions,
    as_json: Json = False,
) -> None:
    """Measure a model's speed and memory, beside llama.cpp's own kernels."""
    from tenuto.diagnose.bench.suite import Suite, Workload
    from tenuto.store import Store, teams

    if clients or against:
        from tenuto.diagnose.bench.clients import ClientBenchmark

        benchmark = ClientBenchmark(
            model, load_options, clients or 1, generate or 64, against, api_key
        )
        return _print(benchmark.setup, list(benchmark.rows(rounds)), against and "server", as_json)
    text = None if perplexity is None else read_text(perplexity)
    work = Workload(rounds, prompt, generate, depth, stock, text, windows)
    with Display() as display:
        entry = teams.main_alone(Store().resolve(model, display), display)
        suite = Suite(entry, load_options, work, display)
        rows = list(suite.rows())
    return _print(suite.setup, rows, "stock" if stock else None, as_json)


def _print(
    setup: dict[str, Any], rows: list["Comparison"], other: str | None, as_json: bool
) -> None:
    about = ", ".join(f"{name} {value}" for name, value in setup.items())
    heading = f"{'':40}{'Tenuto':>9}" + (f"{other:>9}   ratio (range)" if other else "")
    text = "\n".join([about, "", heading, *map(_line, rows)])
    print_report(as_json, {**setup, "rows": [asdict(row) for row in rows]}, text)


def _figure(value: float) -> str:
    return f"{value:9.4g}" if value < 1000 else f"{value:9.0f}"


def _line(row: "Comparison") -> str:
    name = f"{row.name} ({row.unit})" if row.unit else row.name
    line = f"{name:40}{_figure(row.tenuto)}"
    if row.stock is not None:
        line += f"{_figure(row.stock)}   {row.ratio:.{2 if row.unit else 4}f}"
    if row.spread:
        line += f"  ({row.spread[0]:.2f} to {row.spread[1]:.2f})"
    return line
