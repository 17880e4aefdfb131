"""Which distribution provides a well-known module.

A name that is not here is never guessed: anyone can publish a package under a likely name.
"""

from __future__ import annotations

# Imported and installed under the same name, give or take case and `_` for `-`.
_SAME_NAME = """
    accelerate aiofiles aiohttp albumentations altair anndata anthropic anyio anywidget arch arrow
    arviz astropy astroquery attrs autograd awkward bambi bitarray black bokeh boto3 botocore
    bottleneck bqplot branca cachetools cartopy catboost category_encoders cffi cftime chardet
    click cloudpickle cmocean colorama colorcet contextily control corner cryptography cvxopt
    cvxpy cycler cython cytoolz dash dask datasets datashader deltalake diffusers dill distributed
    duckdb dynesty einops emcee emoji empiricaldist equinox evaluate fairlearn faker fastai
    fastapi fastparquet feedparser fiona flask flax folium fsspec gcsfs gdown gensim geodatasets
    geopandas geopy gradio graphviz great_tables gymnasium h3 h5netcdf h5py hdbscan holoviews
    html5lib httpx huggingface_hub humanize hvplot hyperopt hypothesis igraph imageio ipycanvas
    ipyleaflet ipympl ipyparallel ipywidgets itables jax jaxlib jieba jinja2 joblib jsonschema
    kagglehub kaleido keras langchain langchain_community langchain_core langchain_openai
    librosa lifelines lightgbm lightning lime line_profiler lmfit loguru lxml mapclassify markdown
    markupsafe matplotlib matplotlib_venn memory_profiler metpy missingno mlflow mlxtend mne
    more_itertools moviepy mplfinance mpmath msgpack narwhals nbconvert nbformat nest_asyncio
    netcdf4 networkx nibabel nilearn nltk numba numexpr numpy numpy_financial numpyro onnx
    onnxruntime openai openpyxl optax optuna orjson ortools osmnx packaging pandas
    pandas_datareader pandera panel param paramiko patsy pdfplumber peft pendulum pingouin pint pip
    plotly plotnine pmdarima polars pooch prettytable prophet psutil pulp pyarrow pycountry
    pydantic pydeck pydot pygame pygments pymc pymongo pymysql pyomo pyparsing pypdf pyproj
    pyspark pytest pytorch_lightning pytz pyvis pyvista qiskit qrcode qutip rapidfuzz rasterio ray
    rdflib rdkit redis regex reportlab requests rich rioxarray s3fs safetensors scanpy scipy
    scrapy seaborn selenium sentence_transformers sentencepiece setuptools shap shapely simpy six
    sktime sortedcontainers soundfile spacy sqlalchemy sqlglot squarify statsmodels streamlit
    sympy tables tabulate tenacity tensorboard tensorflow tensorflow_datasets termcolor textblob
    threadpoolctl tifffile tiktoken timm tokenizers toml tomli tomlkit toolz torch torchaudio
    torchmetrics torchvision tqdm transformers trimesh trio typer typing_extensions tzdata
    ultralytics uncertainties unidecode uproot urllib3 vega_datasets wandb watermark websockets
    wordcloud xarray xgboost xlrd xlsxwriter xmltodict xxhash yellowbrick yfinance zarr
"""

_DISTRIBUTIONS = {name: name.replace("_", "-") for name in _SAME_NAME.split()} | {
    "attr": "attrs",
    "azure.storage.blob": "azure-storage-blob",
    "bio": "biopython",
    "bs4": "beautifulsoup4",
    "crypto": "pycryptodome",
    "cv2": "opencv-python-headless",
    "dask.array": "dask[array]",
    "dask.dataframe": "dask[dataframe]",
    "dask.distributed": "dask[distributed]",
    "dateutil": "python-dateutil",
    "docx": "python-docx",
    "dotenv": "python-dotenv",
    "faiss": "faiss-cpu",
    "fitz": "pymupdf",
    "git": "gitpython",
    "google.cloud.bigquery": "google-cloud-bigquery",
    "google.cloud.storage": "google-cloud-storage",
    "google.protobuf": "protobuf",
    "ibis": "ibis-framework[duckdb]",
    "imblearn": "imbalanced-learn",
    "jwt": "pyjwt",
    "mpl_toolkits": "matplotlib",
    "mpl_toolkits.basemap": "basemap",
    "mysqldb": "mysqlclient",
    "openssl": "pyopenssl",
    "pil": "pillow",
    "pkg_resources": "setuptools<81",
    "pptx": "python-pptx",
    "psycopg": "psycopg[binary]",
    "psycopg2": "psycopg2-binary",
    "pylab": "matplotlib",
    "pymupdf": "pymupdf",
    "pywt": "pywavelets",
    "ruamel.yaml": "ruamel.yaml",
    "serial": "pyserial",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "skopt": "scikit-optimize",
    "slugify": "python-slugify",
    "snowflake.connector": "snowflake-connector-python",
    "umap": "umap-learn",
    "yaml": "pyyaml",
}
WELL_KNOWN = frozenset(_DISTRIBUTIONS.values())


def distribution_for(module: str) -> str | None:
    """The requirement that provides `module`, which may be dotted; None if we do not know."""
    parts = module.lower().split(".")
    names = (".".join(parts[:length]) for length in range(len(parts), 0, -1))
    return next((_DISTRIBUTIONS[name] for name in names if name in _DISTRIBUTIONS), None)
