"""Minimum Message Length inference for any model written in JAX."""

from mmljax import models
from mmljax.adapters import plots, reports  # noqa: F401  They register how results show themselves.
from mmljax.adapters.programs import conversion  # noqa: F401  It registers `Model.from_numpyro`.
from mmljax.core.code import Code, Coded, Groundwork, Packing
from mmljax.core.effects import model as _  # noqa: F401  It registers `effects=`.
from mmljax.core.effects.laws import effect
from mmljax.core.errors import DataError, FitError, ModelError
from mmljax.core.fisher.families import Family
from mmljax.core.grouped.row_model import RowModel
from mmljax.core.model import Model
from mmljax.core.optimise.scoring import scoring
from mmljax.core.optimise.solve import Solution
from mmljax.core.prior.factors import Prior
from mmljax.core.series.autoregression import Autoregression
from mmljax.core.series.stationary import stationary
from mmljax.core.spaces import (
    Space,
    binary,
    categories,
    censored,
    circle,
    correlation,
    counts,
    covariance,
    interval,
    ordered,
    positive,
    real,
    simplex,
    sphere,
)
from mmljax.core.template import Template
from mmljax.host.comparison import compare, compare_many
from mmljax.host.comparison_results import Comparison, Comparisons
from mmljax.host.data.intervals import between
from mmljax.host.derivation import Derivation
from mmljax.host.evidence import Evidence, evidence, posterior
from mmljax.host.fitting import fit, fit_many
from mmljax.host.formula import fisher_information, message_length, solve
from mmljax.host.results import Fit, Fits
from mmljax.host.sampling import sample
from mmljax.models.hidden_markov import hidden_markov
from mmljax.models.mixtures import mixture
from mmljax.searches.automata.grammar import Automaton, automaton
from mmljax.searches.clusters.clustering import Clustering, cluster
from mmljax.searches.networks.network import Network, network
from mmljax.searches.segments.segmentation import Segmentation, segment
from mmljax.searches.strict.code import StrictMML, smml
from mmljax.searches.terms.result import Terms
from mmljax.searches.terms.selection import select_terms
from mmljax.searches.trees.result import Tree
from mmljax.searches.trees.search import tree
from mmljax.studies.simulation import simulate
from mmljax.studies.study import Study

__all__ = [
    "Automaton",
    "Autoregression",
    "Clustering",
    "Code",
    "Coded",
    "Comparison",
    "Comparisons",
    "DataError",
    "Derivation",
    "Evidence",
    "Family",
    "Fit",
    "FitError",
    "Fits",
    "Groundwork",
    "Model",
    "ModelError",
    "Network",
    "Packing",
    "Prior",
    "RowModel",
    "Segmentation",
    "Solution",
    "Space",
    "StrictMML",
    "Study",
    "Template",
    "Terms",
    "Tree",
    "automaton",
    "between",
    "binary",
    "categories",
    "censored",
    "circle",
    "cluster",
    "compare",
    "compare_many",
    "correlation",
    "counts",
    "covariance",
    "effect",
    "evidence",
    "fisher_information",
    "fit",
    "fit_many",
    "hidden_markov",
    "interval",
    "message_length",
    "mixture",
    "models",
    "network",
    "ordered",
    "positive",
    "posterior",
    "real",
    "sample",
    "scoring",
    "segment",
    "select_terms",
    "simplex",
    "simulate",
    "smml",
    "solve",
    "sphere",
    "stationary",
    "tree",
]
