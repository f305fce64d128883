"""The command that compares the rankings from proxy training and from longer training, without a service."""

from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from nasmith.cli import options
from nasmith.cli.output import print_json, print_stderr, print_stdout
from nasmith.cli.submit import apply_overrides, load_job
from nasmith.errors import SpecError

app, proxy_app = Typer(), Typer(help="Work with the short training that scores trials.", no_args_is_help=True)
app.add_typer(proxy_app, name="proxy")


@proxy_app.command("check")
def check_proxy(
    source: options.Source,
    space: options.Space = None,
    samples: Annotated[int, Option(min=4, max=1000, help="The number of architectures.")] = 20,
    epochs: Annotated[float, Option(min=0.1, help="The epochs of the reference training.")] = 3,
    max_params: options.MaxParams = None,
    seed: options.Seed = None,
    plot: Annotated[Path | None, Option(help="The plot's file. Default: in the state directory.")] = None,
    assignments: options.Assignments = None,
    as_json: options.Json = False,
) -> None:
    """Train random architectures with the proxy and for longer, and report the rank correlation."""
    from nasmith.proxy_check.ranking import create_report, save_scatter_plot
    from nasmith.proxy_check.runs import ProxyCheck
    from nasmith.schemas.job_spec import JobSpec

    if plot and (plot.suffix.lower() not in (".png", ".svg", ".pdf") or not plot.parent.is_dir()):
        raise SpecError(f"--plot takes a .png, .svg or .pdf file in an existing directory, not {plot}")
    overrides = {"space.name": space, "limits.params": max_params, "seed": seed}
    runs = ProxyCheck(JobSpec.parse(apply_overrides(load_job(source), overrides, assignments)), epochs)
    result = create_report(runs.spec, *runs.train_samples(samples, print_stderr))
    save_scatter_plot(result, plot := plot or runs.directory / "scatter.png")
    if as_json:
        print_json({**result.model_dump(), "plot": str(plot)})
        return
    for label, tau, (low, high) in (
        ("the search's signal", result.tau, result.tau_interval),
        ("size alone", result.size_tau, result.size_tau_interval),
        ("the signal's lead over size", result.tau - result.size_tau, result.lead_interval),
    ):
        print_stdout(f"tau, {label}: {tau:.2f} (95% interval {low:.2f} to {high:.2f})")
    print_stdout(f"tau, raw short-run reward: {result.raw_tau:.2f}")
    if result.similar_size_tau is not None:
        print_stdout(f"tau, pairs within 2x in size: {result.similar_size_tau:.2f}")
    if result.top_quarter_tau is not None:
        print_stdout(f"tau, the signal's top quarter: {result.top_quarter_tau:.2f}")
    if (baseline := result.baseline_reference) is not None:
        count, best = f"{result.above_baseline} of {len(result.rows)}", max(r.reference for r in result.rows)
        print_stdout(f"headroom: {count} beat the baseline's {baseline:.3g}; the best has {best:.3g}")
    noise, spread, seconds = result.seed_noise, result.spread, result.reference_seconds
    print_stdout(f"seed noise: {noise:.3g}, against a spread of {spread:.3g} between architectures")
    print_stdout(f"cost: {result.cost_ratio:.3f} of the reference's {seconds:.1f} s per architecture")
    print_stdout(f"plot: {plot}")
