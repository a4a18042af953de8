"""The biology of the whole lung: where the alveolar cells come from, their drivers, and mixed-up predicted cells."""

import numpy as np
import pandas as pd
from common import cached_vae, load, quiet
from fitting import fit_flow

from flatscvi import tl

MARKERS = {
    "AT1": ["Ager", "Akap5", "Clic5", "Hopx", "Pdpn", "Vegfa"],
    "AT2": ["Lamp3", "Lpcat1", "Sftpa1", "Sftpb", "Sftpc", "Sftpd"],
}
COMPARTMENTS = {
    "epithelial": ["Epcam", "Cdh1", "Krt8", "Krt18", "Krt19", "Nkx2-1", "Cldn18", "Sftpc", "Ager"],
    "endothelial": ["Cdh5", "Pecam1", "Cldn5", "Egfl7", "Kdr", "Esam"],
    "stromal": ["Col1a1", "Col1a2", "Col3a1", "Tcf21", "Pdgfra", "Pdgfrb", "Mfap4"],
}


def two_compartments(adata) -> str:
    """Give the shares of cells with two markers of each of two compartments, and with a quarter from the second."""
    markers = [adata[:, adata.var_names.isin(genes)].X.toarray() for genes in COMPARTMENTS.values()]
    detected = np.sum([(x > 0).sum(axis=1) >= 2 for x in markers], axis=0) >= 2
    counts = np.sort([x.sum(axis=1) for x in markers], axis=0)  # a few stray molecules are ambient RNA
    return f"{detected.mean():.3f} ({(detected & (counts[1] >= counts.sum(axis=0) / 4)).mean():.3f})"


if __name__ == "__main__":
    quiet()
    pd.set_option("display.width", 200, "display.max_columns", 30)
    vae = cached_vae("lung_whole", adata := load("lung"))
    flow, obs = fit_flow(adata, couple_within="sort_gate"), adata.obs
    for start, end, rows in ((26.5, 12.5, ["AT1", "AT2"]), (16.5, 26.5, ["Epithel"]), (18.5, 26.5, ["MacII"])):
        table = tl.transition_table(flow, "cell_type", start, end).loc[rows]
        print(table.loc[:, table.max() > 0.005].round(2))

    drivers = tl.driver_genes(flow, vae, "cell_type", list(MARKERS))
    for fate, markers in MARKERS.items():
        ranks = drivers[drivers["fate"] == fate].set_index("gene")["rank"]
        print(fate, "top 10:", *ranks.index[:10], "| markers:", ranks[np.intersect1d(markers, ranks.index)].to_dict())

    rates = flow.get_growth_rate()
    print("change in share per day, from", rates.min().round(2), "to", rates.max().round(2))
    for start, end in ((12.5, 16.5), (16.5, 18.5), (obs["time"][obs["time"] < 26].max(), 26.5)):
        real = adata[obs["time"].isin([start, end]) & (obs["sort_gate"] == "CD45-")]
        depths = np.asarray(real.X.sum(axis=1)).ravel()
        predicted = tl.predict(flow, vae, (start + end) / 2, len(depths), library_size=depths, group="CD45-")
        print(f"two compartments, {start:g} to {end:g}:", two_compartments(predicted), "real:", two_compartments(real))
