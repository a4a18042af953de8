"""Every AnnData key that the package writes or expects."""

LATENT = "X_flatscvi"  # obsm: posterior means in flat coordinates
VELOCITY = "velocity_flatscvi"  # obsm: latent units per unit of time
FATES = "fate_probabilities"  # obsm
FATES_SD = "fate_probabilities_sd"  # obsm: over resampled cells
GROWTH_PRIOR = "growth_prior"  # obs: log growth per unit of time
GROWTH_RATE = "growth_rate"  # obs: that, plus the fitted change in share
TIME = "time_flatscvi"  # obs: the time label read as a number
LATENT_KEY = "flatscvi_latent_key"  # uns: the obsm key that a flow was last set up with
LOOKS = "flatscvi_looks"  # uns: the axes, categories and ranges that the data had then, so that a subset is drawn alike
TIME_UNIT = "time_unit"  # uns: the user's own word for it, if the time labels have none
UMAP = "X_flatscvi_umap"  # obsm of a run's results, if the data has no such embedding
RUN = "flatscvi_run"  # uns of a run's results: its flags
COUNTS_LAYER = "flatscvi_counts_layer"  # uns of a run's results: its --layer
MAPPED = "X_flatscvi_mapped"  # obsm of a query: its cells in the flow's embedding
MODALITIES = "flatscvi_modalities"  # uns of a MuData's modalities, side by side: which columns are whose
MODALITY = "flatscvi_modality"  # uns of one modality, which some cells may lack: its name
EMBEDDINGS = "flatscvi_embeddings"  # uns: what the models of recent embeddings corrected for

# Predicted cells
MEAN = "mean"  # layers
PREDICTED_TIME = "time"  # obs
SOURCE_CELL = "source_cell"  # obs
SOURCE_TIME = "source_time"  # obs

# Written by scvi-tools' set-up
SCVI_BATCH = "_scvi_batch"  # obs
SCVI_COVARIATES = "_scvi_extra_categorical_covs"  # obsm

# A child of scvi-tools' logger, so that `scvi.settings.verbosity` governs our messages too.
LOGGER = "scvi.flatscvi"

TIME_LABEL = "time_label"  # attrs of a frame: what a plot calls its time axis
