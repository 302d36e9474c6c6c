"""scikit-learn estimators, which need the `sklearn` extra."""

from mmljax.adapters.extras import optional

optional("sklearn", "sklearn", "mmljax.sklearn")

from mmljax.adapters.estimators import MMLMixture, MMLRegressor  # noqa: E402
from mmljax.adapters.tree_estimators import MMLTreeClassifier, MMLTreeRegressor  # noqa: E402

__all__ = ["MMLMixture", "MMLRegressor", "MMLTreeClassifier", "MMLTreeRegressor"]
