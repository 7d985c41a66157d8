"""Autoencoders, dense and convolutional, that compress rows or remove their noise."""

import math
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import Tags, check_array
from sklearn.utils.validation import check_is_fitted, validate_data

from shrinkage._base import validation
from shrinkage._base.estimator import Transformer, clear_fitted
from shrinkage._base.validation import FLOATS, align_columns, matching_rows, one_of, shared_alpha
from shrinkage._neural.architecture import ACTIVATIONS
from shrinkage._neural.fitting import (
    AutoencoderOptions,
    fit_conv_autoencoder,
    fit_dense_autoencoder,
)
from shrinkage._neural.networks import (
    REGRESSION_LOSSES,
    hidden_sizes,
    set_fitted_attributes,
    torch_module,
    training_plan,
)
from shrinkage._neural.training import NetworkFit, Noise, TrainingPlan
from shrinkage._utils.arrays import row_blocks
from shrinkage._utils.errors import InputError, warn

# An image has at most this many channels (RGBA), so a longer last axis is probably its width.
_MOST_CHANNELS = 4


class Autoencoder(Transformer):
    """A dense autoencoder that starts from PCA, and so by default is never worse on its rows.

    It minimises ½‖f(X + N) − X‖² + (α/2) Σ‖W‖², in the units of X.

    `activation`, `alpha`, `alphas`, `epochs`, `learning_rate`, `batch_size`, `device` and
    `random_state` are as in `NetworkRegressor`.

    Parameters
    ----------
    code : "auto" or int
        How many numbers `transform` gives for a row.
    hidden : "auto" or sequence of int
        The sizes of the encoder's hidden layers, which the decoder mirrors.
    loss : "l2" or "l1"
        The absolute error suits training rows with gross corruptions.
    input_noise : number
        The standard deviation of the noise N, in the units of X. With it, `denoise` removes such
        noise.
    scale : bool
        Standardise the columns inside. The loss is then in those units.

    Attributes
    ----------
    code_ : int
        The length of a code. `module_.encoder` makes it, and `module_.decoder` reads it.
    history_, hidden_, alpha_, epochs_, learning_rate_, batch_size_, device_, path_
        As in `NetworkRegressor`.

    Examples
    --------
    >>> import numpy as np
    >>> from shrinkage import Autoencoder
    >>> centres = np.random.default_rng(0).random((200, 1))
    >>> X = np.exp(-50 * (np.linspace(0, 1, 24) - centres) ** 2)  # One bump in each row.
    >>> model = Autoencoder(code=2, hidden=(32,), alpha=0, epochs=20).fit(X)
    >>> codes = model.transform(X)
    >>> codes.shape, model.inverse_transform(codes).shape
    ((200, 2), (200, 24))

    References
    ----------
    Hinton and Salakhutdinov, "Reducing the Dimensionality of Data with Neural Networks", Science
    313, 504-507, 2006.
    """

    _sparse_format = False
    module_ = property(torch_module)

    def __init__(
        self,
        code: Any = "auto",
        *,
        hidden: Any = "auto",
        activation: str = "relu",
        loss: str = "l2",
        input_noise: float = 0.0,
        alpha: Any = "auto",
        alphas: Any = None,
        epochs: Any = "auto",
        learning_rate: Any = "auto",
        batch_size: Any = "auto",
        scale: bool = False,
        device: Any = "auto",
        random_state: Any = 0,
    ) -> None:
        self.code = code
        self.hidden = hidden
        self.activation = activation
        self.loss = loss
        self.input_noise = input_noise
        self.alpha = alpha
        self.alphas = alphas
        self.epochs = epochs
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.scale = scale
        self.device = device
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags

    @matching_rows
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Train the network to reconstruct the rows.

        Parameters
        ----------
        X : array or frame of shape (n_samples, n_features)
            The training rows, or images of shape (n_samples, height, width) or (n_samples, height,
            width, channels). They are not changed.
        y : None
            Ignored.
        sample_weight : array of shape (n_samples,), optional
            How much each row counts. A weight of 0 drops a row, and a whole number repeats it.

        Returns
        -------
        self
            The fitted estimator.
        """
        clear_fitted(self)
        X = self._read_images(X, reset=True)
        weights = validation.row_weights(sample_weight, len(X))
        if weights is not None and not weights.all():
            X, weights = (part[validation.weighted_positions(weights)] for part in (X, weights))
        std = validation.number("input_noise", self.input_noise, zero=True)
        options = AutoencoderOptions(
            hidden_sizes(self.hidden),
            self._code(),
            one_of("activation", self.activation, ACTIVATIONS),
            validation.flag("scale", self.scale),
            Noise(np.array(std)) if std else None,
        )
        fit = self._train(X, weights, options, training_plan(self, REGRESSION_LOSSES))
        self._n_features_out = math.prod(fit.network.code_shape)
        self.code_ = None if fit.network.is_local else self._n_features_out
        set_fitted_attributes(self, fit)
        return self

    def transform(self, X: Any) -> NDArray:
        """Encode the rows.

        Parameters
        ----------
        X : array or frame
            Rows or images shaped like those of `fit`. Images may be flattened.

        Returns
        -------
        array of shape (n_samples, code_length)
            Each row's code, flattened.
        """
        X = self._read_images(X)
        return self._model.run(X, "encoder")

    def inverse_transform(self, X: Any) -> NDArray:
        """Decode the codes.

        Parameters
        ----------
        X : array of shape (n_samples, code_length)
            Codes, as `transform` gives them.

        Returns
        -------
        array
            The rows that they stand for, in the shape and the units of the training rows.
        """
        codes = self._read_codes(X)
        return self._model.run(codes, "decoder")

    def denoise(self, X: Any) -> NDArray:
        """Encode and decode the rows. A model fitted with `input_noise` removes such noise.

        Parameters
        ----------
        X : array or frame
            Rows or images shaped like those of `fit`. Images may be flattened.

        Returns
        -------
        array
            The reconstruction, in the shape and the units of X.
        """
        X = self._read_images(X)
        return self._model.predict(X).reshape(X.shape)

    def reconstruction_error(self, X: Any) -> NDArray:
        """Measure how far each row is from its reconstruction.

        Parameters
        ----------
        X : array or frame
            Rows or images shaped like those of `fit`. Images may be flattened.

        Returns
        -------
        array of shape (n_samples,)
            The squared distances, in the units of X.
        """
        X = self._read_images(X)
        blocks = (X[block] for block in row_blocks(len(X), X[0].size // 32, fewest=1))
        errors = (self._model.predict(rows).reshape(rows.shape) - rows for rows in blocks)
        return np.concatenate([(part.reshape(len(part), -1) ** 2).sum(axis=1) for part in errors])

    def _code(self) -> int | None:
        return validation.unless_auto("code", self.code, validation.whole_number)

    def _train(
        self, X: NDArray, weights: NDArray | None, options: AutoencoderOptions, plan: TrainingPlan
    ) -> NetworkFit:
        if options.code and options.hidden and min(options.hidden) < options.code:
            warn(
                f"A hidden layer of {min(options.hidden)} units cannot pass on a code of "
                f"{options.code} numbers, so PCA may do better. Widen it."
            )
        search = shared_alpha(self.alpha, self.alphas)
        return fit_dense_autoencoder(X, weights, options, search, plan)

    def _read_images(self, X: Any, reset: bool = False) -> NDArray:
        """Images keep their shape. Once fitted on them, it takes them flattened too."""
        if not reset:
            check_is_fitted(self)
        X = align_columns(self, X, reset)
        rows = check_array(X, dtype=FLOATS, allow_nd=True, estimator=self, input_name="X")
        if rows.ndim > 4 or rows.size == 0:
            raise InputError(f"X must hold rows, or images with channels last, not {rows.shape}.")
        if not reset and rows.ndim > 2 and rows.shape[1:] != (shape := self._model.shapes[0]):
            raise InputError(
                f"Each row has the shape {rows.shape[1:]}, but the model's is {shape}."
            )
        flat = X if rows.ndim == 2 else rows.reshape(len(rows), -1)
        validate_data(self, flat, reset=reset, skip_check_array=True)
        return rows


class ConvAutoencoder(Autoencoder):
    """A convolutional autoencoder for signals (n × length) and images (channels last).

    `loss` and `input_noise` are as in `Autoencoder`. `activation`, `alpha`, `alphas`, `epochs`,
    `learning_rate`, `batch_size`, `device` and `random_state` are as in `NetworkRegressor`.

    Parameters
    ----------
    code : "auto", None or int
        With an int, the layers shrink the image, and a dense one gives that many numbers. With
        None, nothing is compressed: the code is the last layer's feature maps, which suits
        denoising. "auto" is None if there is `input_noise`, and otherwise chooses a length.
    hidden : "auto" or sequence of int
        The channels of the encoder's layers, which the decoder mirrors. "auto" is (32, 32), or
        more if the code needs them, or (128, 32) if nothing is compressed.
    scale : bool
        Standardise the channels inside.

    Attributes
    ----------
    code_ : int or None
        The length of a code, or None if nothing is compressed.
    history_, hidden_, alpha_, epochs_, learning_rate_, batch_size_, device_, path_
        As in `NetworkRegressor`.

    Examples
    --------
    >>> import numpy as np
    >>> from shrinkage import ConvAutoencoder
    >>> rng = np.random.default_rng(0)
    >>> clean = np.sin(np.arange(32) / 5 + 6 * rng.random((100, 1)))
    >>> model = ConvAutoencoder(hidden=(8,), input_noise=0.5, alpha=0, epochs=20).fit(clean)
    >>> noisy = clean + 0.5 * rng.normal(size=clean.shape)
    >>> bool(np.std(model.denoise(noisy) - clean) < 0.3)
    True

    References
    ----------
    Masci, Meier, Cireşan and Schmidhuber, "Stacked Convolutional Auto-Encoders for Hierarchical
    Feature Extraction", ICANN 2011.
    """

    def _code(self) -> int | None:
        return None if self.code is None else super()._code()

    def _train(
        self, X: NDArray, weights: NDArray | None, options: AutoencoderOptions, plan: TrainingPlan
    ) -> NetworkFit:
        if options.hidden == ():
            raise InputError("hidden needs the channels of at least one layer, such as (32,).")
        if X.ndim == 4 and X.shape[1] in (1, 3) and min(X.shape[2:]) > _MOST_CHANNELS:
            raise InputError(
                f"X has the shape {X.shape}, so its channels seem to come first. Put them last "
                "with numpy.moveaxis(X, 1, -1). Give signals as n × length × 1 × channels."
            )
        compress = options.code is not None or (self.code is not None and options.noise is None)
        search = shared_alpha(self.alpha, self.alphas)
        return fit_conv_autoencoder(X, weights, options, search, plan, compress=compress)
