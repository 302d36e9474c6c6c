"""scikit-learn estimators, which need the `sklearn` extra."""

from mmljax.adapters.extras import optional

optional("sklearn", "sklearn", "mmljax.sklearn")

from mmljax.adapters.estimators.mixture import MMLMixture  # noqa: E402
from mmljax.adapters.estimators.regressor import MMLRegressor  # noqa: E402

__all__ = ["MMLMixture", "MMLRegressor"]
