"""The embryoid body time course of Moon et al. (2019)."""

import gzip
import io
import os
import zipfile

import anndata as ad
import numpy as np
import pandas as pd
from scipy.io import mmread
from scipy.sparse import csr_matrix

URL = (
    "https://data.mendeley.com/public-files/datasets/v6n743h5ng/files/"
    "b1865840-e8df-4381-8866-b04d57309e1d/file_downloaded"
)
SHA256 = "f0f07b7b5b5bc04e61fbe0e553c1e202e940dd5332cb7ac25f5a27df0170db92"
SAMPLES = {"T0_1A": "Day 00-03", "T2_3B": "Day 06-09", "T4_5C": "Day 12-15", "T6_7D": "Day 18-21", "T8_9E": "Day 24-27"}


def embryoid_body(cache_dir: str | os.PathLike | None = None, url: str = URL, sha256: str = SHA256) -> ad.AnnData:
    """Download, once, human embryoid bodies over 27 days (Moon et al. 2019; Mendeley Data v6n743h5ng).

    Parameters
    ----------
    cache_dir
        Where to keep the archive. By default the user's cache folder.
    url, sha256
        Another copy of the archive, and its checksum.

    Returns
    -------
    Raw counts of about 31,000 cells × 33,694 genes, before any quality control, with the time in ``obs["day"]``.
    Repeated gene symbols are numbered, and ``var["gene_id"]`` holds the Ensembl identifiers.
    """
    import pooch

    # The host refuses the default user agent of some Python clients.
    downloader = pooch.HTTPDownloader(headers={"User-Agent": "Mozilla/5.0 (compatible; flatscvi)"})
    folder = cache_dir or pooch.os_cache("flatscvi")
    path = pooch.retrieve(url, f"sha256:{sha256}", "embryoid_body.zip", folder, downloader=downloader)
    with zipfile.ZipFile(path) as archive:
        samples = [_read_sample(archive, sample) for sample in SAMPLES]
    adata = ad.concat(samples, label="day", keys=list(SAMPLES.values()), merge="same")
    adata.var_names = pd.Index(adata.var.pop("symbol").to_numpy())
    adata.var_names_make_unique()
    return adata


def _read_sample(archive: zipfile.ZipFile, sample: str) -> ad.AnnData:
    def member(*stems: str) -> io.BytesIO:
        name = next(n for n in archive.namelist() if n.startswith(tuple(f"scRNAseq/{sample}/{s}." for s in stems)))
        return io.BytesIO(gzip.decompress(archive.read(name)) if name.endswith(".gz") else archive.read(name))

    genes, barcodes = (
        pd.read_csv(member(*stems), sep="\t", header=None, dtype=str, keep_default_na=False)
        for stems in (("genes", "features"), ("barcodes",))
    )
    return ad.AnnData(
        csr_matrix(mmread(member("matrix"), spmatrix=False).T, dtype=np.float32),
        obs=pd.DataFrame(index=[f"{barcode}_{sample}" for barcode in barcodes[0]]),
        var=pd.DataFrame({"gene_id": genes[0].to_numpy(), "symbol": genes[1].to_numpy()}, index=genes[0].to_numpy()),
    )
