"""Plots of frames."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes

from flatscvi._checks import some
from flatscvi.evaluation import summarize_holdout
from flatscvi.pl._style import MAX_PANELS, PALETTE, category_colours, panel, panels, side_legend, text, time_axis
from flatscvi.prediction import Band

_CURVES = {
    "−ELBO": ["elbo_train", "elbo_validation"],
    "Flatness penalty": ["flatness_penalty_train", "flatness_penalty_validation"],
    "α": ["alpha"],
    "Flow loss": ["flow_loss_train"],
    "Score loss": ["score_loss_train"],
    "Geodesic loss": ["geodesic_loss_train", "geodesic_loss_validation"],
}


def history(history: Mapping[str, pd.DataFrame], ax: Any = None) -> list[Axes]:
    """Plot a model's training curves, a panel per quantity.

    The first 5% of the epochs may be off the scale, so that they don't flatten the rest of the curve.

    Parameters
    ----------
    history
        The ``history`` of a trained model, such as ``vae.history`` or ``flow.history``.
    ax
        The axes to draw on, one for each quantity. By default a new figure is made.

    Returns
    -------
    A list of axes, one for each quantity.
    """
    curves = {title: [key for key in keys if key in history] for title, keys in _CURVES.items() if keys[0] in history}
    for axes, (title, keys) in zip(grid := panels(ax, len(curves)), curves.items(), strict=True):
        for key in keys:
            axes.plot(history[key].index + 1, history[key][key], label=key.rpartition("_")[2])
        settled = np.concatenate([history[key][key].to_numpy()[len(history[key]) // 20 :] for key in keys])
        margin = 0.05 * np.ptp(settled) + 1e-9  # the first epochs are so far off that they would flatten the rest
        axes.set(title=title, xlabel="epoch", ylim=(settled.min() - margin, settled.max() + margin))
        if len(keys) > 1:
            axes.legend(frameon=False)
    return grid


def _few(names: Any, what: str) -> list:
    if len(names := list(dict.fromkeys(names))) > MAX_PANELS:
        raise ValueError(f"{len(names):,} {what} are too many to plot. Choose at most {MAX_PANELS}.")
    return names


def gene_trends(
    trends: pd.DataFrame | Band | Mapping[Any, pd.DataFrame | Band],
    observed: pd.DataFrame | Mapping[Any, pd.DataFrame] | None = None,
    adata: AnnData | None = None,
    color: str | None = None,
    ax: Any = None,
) -> list[Axes]:
    """Plot expression over time, a panel per gene: the model's trends as lines, and the observed means as dots.

    Trends that were asked for with a ``level`` are drawn with their bands.

    Parameters
    ----------
    trends
        The result of :func:`flatscvi.tl.gene_trends`, for at most 24 genes. To compare lineages or arms, give a
        dictionary of such frames by name.
    observed
        The result of :func:`flatscvi.tl.observed_trends` for the same genes. If ``trends`` is a dictionary, give one
        with the same names. By default no dots are drawn.
    adata, color
        The cells and an ``obs`` column whose categories are those names, to give them the colours that they have in
        :func:`embedding`.
    ax
        The axes to draw on, one for each gene. By default a new figure is made.

    Returns
    -------
    A list of axes, one for each gene.

    Examples
    --------
    >>> genes = ["gene_0", "gene_1"]
    >>> trends = {fate: tl.gene_trends(flow, vae, genes, "cell_type", fate, times=10) for fate in ("A", "B")}
    >>> observed = {fate: tl.observed_trends(flow, vae, genes, "cell_type", fate) for fate in ("A", "B")}
    >>> axes = pl.gene_trends(trends, observed, adata, color="cell_type")
    >>> [ax.get_title() for ax in axes]
    ['gene_0', 'gene_1']
    """
    named: Mapping = trends if isinstance(trends, Mapping) else {"": trends}
    dots = {next(iter(named)): observed} if isinstance(observed, pd.DataFrame) else observed or {}
    if isinstance(observed, pd.DataFrame) and len(named) > 1:
        raise ValueError(f"Give `observed` as a dictionary too, with the names of `trends`: {some(named)}.")
    lines = {name: trend.mean if isinstance(trend, Band) else trend for name, trend in named.items()}
    genes, colours = _few(next(iter(lines.values())), "genes"), category_colours(lines, adata, color)
    for axes, gene in zip(grid := panels(ax, len(genes), (3.2, 2.5)), genes, strict=True):
        for name, table in lines.items():
            axes.plot(table[gene], color=colours[name])
            if isinstance(band := named[name], Band):
                axes.fill_between(table.index, band.low[gene], band.high[gene], color=colours[name], alpha=0.2, lw=0)
            if name in dots:
                axes.plot(dots[name][gene], "o", color=colours[name], markersize=4)
        axes.set(
            title=text(gene), xlabel=time_axis(table), ylabel="mean count", ylim=(0, 1.08 * axes.dataLim.ymax or 1)
        )
    if len(lines) > 1:
        side_legend(grid[min(len(grid), 4) - 1], {name: colours[name] for name in lines})
    return grid


def drivers(table: pd.DataFrame, n_genes: int = 5, ax: Axes | None = None, *, max_q: float = 0.05) -> Axes:
    """Plot a heat map of each fate's top driver genes, coloured by their correlation with every fate.

    Only significant drivers are shown, and only the fates that have any. If none has, the plot says so.

    Parameters
    ----------
    table
        The result of :func:`flatscvi.tl.driver_genes`.
    n_genes
        How many genes to take from the top of each fate's ranking. A gene that several fates share is shown once.
    ax
        The axes to draw on. By default a new figure is made.
    max_q
        The ``qvalue`` under which a gene is significant.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> table = tl.driver_genes(flow, vae, "cell_type")
    >>> ax = pl.drivers(table, n_genes=3)
    """
    best = table[(table["qvalue"] < max_q) & (table["correlation"] > 0)].groupby("fate", sort=False).head(n_genes)
    if best.empty:
        (ax := panel(ax, (5, 1))).set_axis_off()
        ax.text(0.5, 0.5, f"No gene is a significant driver (q < {max_q:g}).", ha="center", transform=ax.transAxes)
        return ax
    top, fates = list(dict.fromkeys(best["gene"])), list(dict.fromkeys(best["fate"]))
    grid = table[table["gene"].isin(top)].pivot_table("correlation", "fate", "gene").loc[fates, top]
    ax, limit = panel(ax, (min(3 + 0.2 * len(top), 18), 1.7 + 0.25 * len(fates))), np.abs(grid.to_numpy()).max()
    image = ax.imshow(grid, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
    ax.set_xticks(range(len(top)), map(text, top), rotation=90, fontsize="small")
    ax.set_yticks(range(len(fates)), map(text, fates))
    ax.set_ylabel("fate")
    ax.figure.colorbar(image, ax=ax, label="correlation with fate", pad=0.02)
    return ax


def arms(comparison: pd.DataFrame, ax: Any = None) -> list[Axes]:
    """Plot each arm's difference from the reference arm over time, a panel per fate or gene.

    Bars are the confidence intervals. A point with too few samples for one is hollow.

    Parameters
    ----------
    comparison
        The result of :func:`flatscvi.tl.compare_fates` or :func:`flatscvi.tl.compare_trends`, for at most 24 fates or
        genes.
    ax
        The axes to draw on, one for each fate or gene. By default a new figure is made.

    Returns
    -------
    A list of axes, one for each fate or gene.
    """
    key = "fate" if "fate" in comparison else "gene"
    features, colours = _few(comparison[key], f"{key}s"), category_colours(comparison["condition"].unique())
    nudge = 0.015 * np.ptp(comparison["time"])
    for axes, feature in zip(grid := panels(ax, len(features)), features, strict=True):
        axes.axhline(0, color="grey", linewidth=0.8)
        for k, (arm, rows) in enumerate(comparison[comparison[key] == feature].groupby("condition", sort=False)):
            x, y = rows["time"] + k * nudge, rows["difference"]
            axes.errorbar(x, y, rows["high"] - y, color=colours[arm], capsize=2)
            faces = ["white" if np.isnan(high) else colours[arm] for high in rows["high"]]
            axes.scatter(x, y, s=18, facecolors=faces, edgecolors=[colours[arm]], zorder=3)
        title, unit = (f"Fate {text(feature)}", "share") if key == "fate" else (text(feature), "count")
        axes.set(title=title, xlabel=time_axis(comparison), ylabel=f"{unit}, arm − reference")
    side_legend(grid[min(len(grid), 4) - 1], colours, "arm")
    return grid


def holdout(results: pd.DataFrame, ax: Any = None) -> list[Axes]:
    """Plot how well each method predicts left-out time points, a panel per group.

    The score is the energy distance in gene space, and lower is better. A bar is a method's mean, and a dot is one
    fold: a left-out time, averaged over seeds. The grey band is the noise floor: the mean size of the distance between
    two halves of the real cells.

    Parameters
    ----------
    results
        The result of :func:`flatscvi.tl.holdout`, for at most 24 groups.
    ax
        The axes to draw on, one for each group. By default a new figure is made.

    Returns
    -------
    A list of axes, one for each group.
    """
    table = summarize_holdout(results).table
    energy = results[(results["space"] == "genes") & (results["metric"] == "energy")]
    groups = _few(table.index.get_level_values("group"), "groups")
    for axes, group in zip(grid := panels(ax, len(groups), (6, 3.2), 2), groups, strict=True):
        means, rows = table.loc[group, "mean"].drop("noise_floor", errors="ignore"), energy[energy["group"] == group]
        axes.barh(range(len(means)), means, color=[PALETTE[0] if m == "flat" else PALETTE[10] for m in means.index])
        for k, method in enumerate(means.index):
            folds = rows[rows["method"] == method].groupby("time")["value"].mean()
            label = None if k else "a left-out time"
            axes.scatter(folds, np.full(len(folds), k), color="black", s=10, zorder=3, label=label)
        if len(floor := rows.loc[rows["method"] == "noise_floor", "value"]):
            width = floor.abs().mean()
            axes.axvspan(0, width, color="grey", alpha=0.5, linewidth=0, label=f"noise floor ({width:.2g})")
        axes.legend(frameon=False, loc="upper right")
        axes.set_yticks(range(len(means)), map(text, means.index))
        axes.set(xlabel="energy distance to the left-out cells (lower is better)", ylim=(len(means) - 0.4, -0.6))
        axes.set_title("" if group == "all" else text(group))
    return grid
