"""Drivers of the alveolar fates in mouse lung, and how many cells stay in their compartment."""

import numpy as np
import pandas as pd
from common import cached_vae, load, quiet
from fitting import fit_flow

from flatscvi import tl

COMPARTMENTS = {
    "epithelial": ["AT1", "AT2", "Ciliated", "Epithel"],
    "endothelial": ["Endothel"],
    "stromal": ["Fibro", "Matrix", "Pericytes", "Smooth"],
    "unknown": ["unknown"],
}
MARKERS = {
    "AT1": ["Ager", "Akap5", "Clic5", "Hopx", "Pdpn", "Vegfa"],
    "AT2": ["Lamp3", "Lpcat1", "Sftpa1", "Sftpb", "Sftpc", "Sftpd"],
}


def staying(flow, **kwargs) -> pd.DataFrame:
    """Return, per interval and gate, the mean over labelled cells of the chance to stay in their own compartment."""
    obs, lineage, rows = flow.adata.obs, flow.get_lineage(**kwargs), {}
    labels = pd.get_dummies(obs["compartment"]).drop(columns="unknown").to_numpy(float)
    for k, segment in enumerate(lineage.course.segments):
        earlier, later = lineage.course.populations[k : k + 2]
        reached = lineage.members[k] @ lineage.pull(labels[later], k + 1, k)[k]
        known = labels[earlier].any(axis=1) & reached.any(axis=1)
        stay = (reached * labels[earlier])[known].sum(axis=1) / reached[known].sum(axis=1)
        rows[f"{segment.start:g} to {segment.end:g}"] = (
            pd.Series(stay).groupby(obs["sort_gate"].to_numpy()[earlier][known]).mean()
        )
    return pd.DataFrame(rows).T


def prepared():
    adata = load("lung")
    of_type = {cell_type: name for name, types in COMPARTMENTS.items() for cell_type in types}
    adata.obs["compartment"] = [of_type.get(cell_type, "immune") for cell_type in adata.obs["cell_type"]]
    return adata, cached_vae("lung_whole", adata)


if __name__ == "__main__":
    quiet()
    adata, vae = prepared()
    flows = {
        name: fit_flow(adata, model={"unbalanced": name == "unbalanced"}, couple_within="sort_gate")
        for name in ("balanced", "unbalanced")
    }
    print(pd.concat({name: staying(flow) for name, flow in flows.items()}, axis=1).round(2))
    drivers = tl.driver_genes(flows["unbalanced"], vae, "cell_type", list(MARKERS))
    for fate, markers in MARKERS.items():
        ranks = drivers[drivers["fate"] == fate].set_index("gene")["rank"]
        print(
            fate,
            "top 10:",
            *ranks.index[:10],
            "| markers' ranks:",
            ranks[np.intersect1d(markers, ranks.index)].to_dict(),
        )
