//! The settings of an attention.

use crate::{
    Engine, Mask, Precision, Score,
    rule::{Axis, Expression, Lookup},
};
use burn::tensor::Tensor;

/// Scaled dot-product attention with any mask and score rule.
///
/// q is `[B, Hq, Sq, D]`, k is `[B, Hkv, Sk, D]` and v is `[B, Hkv, Sk, Dv]`, in any strides. Query
/// head `h` reads key head `h / (Hq / Hkv)`, and k and v with a batch of 1 serve all of q. The steps are scale, score
/// rules, bias, mask, softmax and dropout, whatever the order of the settings. A row with no visible key gives zeros.
///
/// It is cheap to clone. Build it once for each batch and share it among the layers, so that they
/// share its mask's tile tables.
///
/// ```
/// # use burn::tensor::{Device, Distribution, Int, Tensor};
/// # use burn_flash_attention::*;
/// # let device = Device::flex();
/// # let random = |shape: [usize; 4]| Tensor::<4>::random(shape, Distribution::Default, &device);
/// let (q, k, v) = (random([2, 8, 10, 32]), random([2, 2, 50, 32]), random([2, 2, 50, 16]));
/// let attn = Attention::new().mask(Mask::last_keys(20)).score(Score::softcap(30.0));
/// println!("{}", attn.plan(&q, &k, &v)?);
/// assert_eq!(attn.try_forward(q, k, v)?.dims(), [2, 8, 10, 16]);
/// # Ok::<(), AttentionError>(())
/// ```
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Attention {
    pub(crate) scale: Option<f64>,
    pub(crate) mask: Option<Mask>,
    pub(crate) scores: Vec<Score>,
    pub(crate) biases: Vec<Score>,
    pub(crate) sinks: Option<Expression>,
    pub(crate) position_offsets: Option<[usize; 2]>,
    pub(crate) dropout: f64,
    pub(crate) is_deterministic: bool,
    pub(crate) is_batch_invariant: bool,
    pub(crate) precision: Precision,
    pub(crate) engine: Option<Engine>,
    pub(crate) shared_memory_limit: Option<usize>,
}

impl Attention {
    /// Every query sees every key, with a scale of `1/sqrt(D)`.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the factor on the dot products. Any finite value will do, zero and negative ones too.
    pub fn scale(mut self, scale: f64) -> Self {
        self.scale = Some(scale);
        self
    }

    /// Hides what `mask` does not keep. A second mask is joined to the first with `&`.
    pub fn mask(mut self, mask: Mask) -> Self {
        self.mask = Some(match self.mask.take() {
            Some(earlier) => earlier & mask,
            None => mask,
        });
        self
    }

    /// Rewrites the scaled scores. Repeated calls apply in order.
    pub fn score(mut self, score: Score) -> Self {
        self.scores.push(score);
        self
    }

    /// Adds a `[B, Hq, Sq, Sk]` tensor to the scores, after their rules. Axes of size 1 broadcast, and
    /// minus infinity hides a key. It gets a gradient in its own shape. Repeated calls add up.
    pub fn bias(mut self, bias: Tensor<4>) -> Self {
        self.biases.push(Score::bias(bias));
        self
    }

    /// Sets one logit for each query head, `[Hq]`, that joins the softmax as a key whose value is
    /// zero. It is not scaled, and it gets a gradient.
    pub fn sinks(mut self, sinks: Tensor<1>) -> Self {
        let sinks = Lookup::shaped(sinks, "`sinks`", &[Axis::Heads]);
        self.sinks = Some(Expression::of(|at| sinks.at(at.head)));
        self
    }

    /// Makes each call one block of the scores of a longer sequence: its first query is at position `first_query`, and
    /// its first key at `first_key`. They are run-time values, and a causal mask or a window keeps its loop bounds.
    ///
    /// Masks, rules and their tensors are those of the whole sequence, and see its positions. A pack or a cache has
    /// positions of its own, and is an error. Join the blocks of a row with [`merge`](crate::merge).
    pub fn position_offsets(mut self, first_query: usize, first_key: usize) -> Self {
        self.position_offsets = Some([first_query, first_key]);
        self
    }

    /// Zeroes each weight with this probability, and scales the others up to match. Like Burn's
    /// dropout, it applies only if q, k or v is on an autodiff device.
    ///
    /// Each call draws a new pattern from the device's generator, so `Device::seed` repeats it, on any
    /// engine. Each replay of a captured graph gets a new one too.
    pub fn dropout(mut self, probability: f64) -> Self {
        self.dropout = probability;
        self
    }

    /// Makes all gradients bit-equal from run to run, for a slower backward pass. The output always is.
    ///
    /// A call is an error if it captures a learned tensor for which that cannot be had.
    pub fn deterministic(mut self, is_deterministic: bool) -> Self {
        self.is_deterministic = is_deterministic;
        self
    }

    /// Makes a query's output bit-equal whatever else is in the call, however its prompt was chunked, and whether or not
    /// its prefix is shared. One kernel then serves all lengths and no keys are split, so few long sequences decode far
    /// more slowly. It covers neither gradients nor [`linear`](crate::linear).
    ///
    /// A call is an error on a backend that is not CubeCL's, and at [`Precision::Fp8`].
    pub fn batch_invariant(mut self, is_batch_invariant: bool) -> Self {
        self.is_batch_invariant = is_batch_invariant;
        self
    }

    /// Sets how far the products of f32 tensors may round their operands. Other types ignore this, and
    /// a device with no tensor cores always computes exactly. [`Precision::Fp8`] alone applies to every type, or is an error.
    pub fn precision(mut self, precision: Precision) -> Self {
        self.precision = precision;
        self
    }

    /// Forces an engine; a call that it cannot take is then an error. Backends other than CubeCL's
    /// have no engines, and say so once through `log`.
    pub fn engine(mut self, engine: Engine) -> Self {
        self.engine = Some(engine);
        self
    }

    /// Plans as if a cube could have at most `bytes` of shared memory, as on a smaller card. The limit
    /// must be 16 KiB or more.
    pub fn shared_memory_limit(mut self, bytes: usize) -> Self {
        self.shared_memory_limit = Some(bytes);
        self
    }
}
