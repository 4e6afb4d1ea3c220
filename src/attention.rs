//! The settings of an attention, and its calls.

use crate::{
    AttentionError, CachedKeys, Engine, Mask, Packing, Plan, Precision, Score,
    axes::{as_batch, packed_lse, with_axes},
    check::{Checked, check},
    dropout::draw_seed,
    placement::Placement,
    reference,
    rule::{Axis, Expression, Lookup},
};
use burn::tensor::{DType, Tensor};

/// Scaled dot-product attention with any mask and score rule.
///
/// q is `[B, Hq, Sq, D]`, k is `[B, Hkv, Sk, D]` and v is `[B, Hkv, Sk, Dv]`, in any strides. Query
/// head `h` reads key head `h / (Hq / Hkv)`. The steps are scale, score rules, bias, mask, softmax
/// and dropout, whatever the order of the settings. A row with no visible key gives zeros.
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
    pub(crate) dropout: f64,
    pub(crate) is_deterministic: bool,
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

    /// Sets how far the products of f32 tensors may round their operands. Other types ignore this, and
    /// a device with no tensor cores always computes exactly.
    pub fn precision(mut self, precision: Precision) -> Self {
        self.precision = precision;
        self
    }

    /// Forces an engine; a call that it cannot take is then an error. Backends other than CubeCL's
    /// ignore this.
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

    /// The output, `[B, Hq, Sq, Dv]`, in the memory order of q.
    ///
    /// # Panics
    ///
    /// Where [`try_forward`](Self::try_forward) returns an error.
    #[track_caller]
    pub fn forward(&self, q: Tensor<4>, k: Tensor<4>, v: Tensor<4>) -> Tensor<4> {
        or_panic(self.try_forward(q, k, v))
    }

    /// As [`forward`](Self::forward), with bad input as an error.
    ///
    /// Like any Burn op this only queues work, so a launch that fails later, for want of memory say,
    /// is reported when its result is read. On an NVIDIA GPU, the first call of a new rule waits for its forward
    /// kernels to compile.
    pub fn try_forward(&self, q: Tensor<4>, k: Tensor<4>, v: Tensor<4>) -> Result<Tensor<4>, AttentionError> {
        self.run(q, [k, v], &Placement::DENSE, false).map(|(out, _)| out)
    }

    /// The output and the natural log-sum-exp of each row, `[B, Hq, Sq]` in f32. It includes the
    /// sinks, and is minus infinity for a row with no visible key. Both are differentiable.
    ///
    /// # Panics
    ///
    /// Where [`try_forward`](Self::try_forward) returns an error.
    #[track_caller]
    pub fn forward_with_lse(&self, q: Tensor<4>, k: Tensor<4>, v: Tensor<4>) -> (Tensor<4>, Tensor<3>) {
        with_lse(self.run(q, [k, v], &Placement::DENSE, true))
    }

    /// Attention within each sequence of a pack, with no work on padding and no read by the host.
    ///
    /// q is `[Tq, Hq, D]`, k is `[Tk, Hkv, D]` and v is `[Tk, Hkv, Dv]`; the output is `[Tq, Hq, Dv]`. Rules
    /// see a sequence as a batch entry, with its own positions and lengths. Tokens outside every sequence
    /// get zeros, forward and backward, and nothing in one sequence reaches another, not even NaN.
    ///
    /// # Panics
    ///
    /// Where [`try_forward_packed`](Self::try_forward_packed) returns an error.
    #[track_caller]
    pub fn forward_packed(&self, q: Tensor<3>, k: Tensor<3>, v: Tensor<3>, packing: &Packing) -> Tensor<3> {
        or_panic(self.try_forward_packed(q, k, v, packing))
    }

    /// As [`forward_packed`](Self::forward_packed), with bad input as an error.
    pub fn try_forward_packed(
        &self,
        q: Tensor<3>,
        k: Tensor<3>,
        v: Tensor<3>,
        packing: &Packing,
    ) -> Result<Tensor<3>, AttentionError> {
        self.run_packed([q, k, v], packing, false).map(|(out, _)| out)
    }

    /// As [`forward_packed`](Self::forward_packed), and the log-sum-exp of each row, `[Tq, Hq]` in f32.
    ///
    /// # Panics
    ///
    /// Where [`try_forward_packed`](Self::try_forward_packed) returns an error.
    #[track_caller]
    pub fn forward_packed_with_lse(
        &self,
        q: Tensor<3>,
        k: Tensor<3>,
        v: Tensor<3>,
        packing: &Packing,
    ) -> (Tensor<3>, Tensor<2>) {
        with_packed_lse(self.run_packed([q, k, v], packing, true))
    }

    /// Attention of each sequence's newest queries to its keys in a cache, with no read by the host.
    ///
    /// q is a pack, `[tokens, Hq, D]`, and the output is `[tokens, Hq, Dv]`. A sequence may have any number
    /// of queries, so one call serves decoding, chunked prefill and a mix of both. Its last query lines up
    /// with its last key, so write the new keys into the cache first. There is no gradient.
    ///
    /// # Panics
    ///
    /// Where [`try_forward_cached`](Self::try_forward_cached) returns an error.
    #[track_caller]
    pub fn forward_cached(&self, q: Tensor<3>, keys: &CachedKeys) -> Tensor<3> {
        or_panic(self.try_forward_cached(q, keys))
    }

    /// As [`forward_cached`](Self::forward_cached), with bad input as an error.
    pub fn try_forward_cached(&self, q: Tensor<3>, keys: &CachedKeys) -> Result<Tensor<3>, AttentionError> {
        self.run_cached(q, keys, false).map(|(out, _)| out)
    }

    /// As [`forward_cached`](Self::forward_cached), and the log-sum-exp of each row, `[tokens, Hq]` in f32.
    ///
    /// # Panics
    ///
    /// Where [`try_forward_cached`](Self::try_forward_cached) returns an error.
    #[track_caller]
    pub fn forward_cached_with_lse(&self, q: Tensor<3>, keys: &CachedKeys) -> (Tensor<3>, Tensor<2>) {
        with_packed_lse(self.run_cached(q, keys, true))
    }

    /// The same function as [`forward`](Self::forward) in plain Burn ops, computed in f32 or wider. It stores the score matrix.
    ///
    /// # Panics
    ///
    /// On bad input, with the message of [`try_forward`](Self::try_forward).
    #[track_caller]
    pub fn reference(&self, q: Tensor<4>, k: Tensor<4>, v: Tensor<4>) -> Tensor<4> {
        let mut checked = or_panic(check(self, &q, [&k, &v], &Placement::DENSE));
        draw_seed(&mut checked.program);
        reference::attend(&checked, &Placement::DENSE, [q, k, v]).0
    }

    /// Says which kernels a call would run, and why. It launches nothing.
    pub fn plan(&self, q: &Tensor<4>, k: &Tensor<4>, v: &Tensor<4>) -> Result<Plan, AttentionError> {
        self.prepare(q, [k, v], &Placement::DENSE).map(|(_, plan)| plan)
    }

    /// As [`plan`](Self::plan), for [`forward_packed`](Self::forward_packed).
    pub fn plan_packed(
        &self,
        q: &Tensor<3>,
        k: &Tensor<3>,
        v: &Tensor<3>,
        packing: &Packing,
    ) -> Result<Plan, AttentionError> {
        packing.check_tokens(q.dims()[0], k.dims()[0])?;
        self.prepare(q, [k, v], &packing.placement).map(|(_, plan)| plan)
    }

    /// As [`plan`](Self::plan), for [`forward_cached`](Self::forward_cached).
    pub fn plan_cached(&self, q: &Tensor<3>, keys: &CachedKeys) -> Result<Plan, AttentionError> {
        let ([k, v], placement) = keys.resolve(q.dims()[0])?;
        self.prepare(q, [&k, &v], &placement).map(|(_, plan)| plan)
    }

    fn prepare<const Q: usize, const K: usize>(
        &self,
        q: &Tensor<Q>,
        [k, v]: [&Tensor<K>; 2],
        placement: &Placement,
    ) -> Result<(Checked, Plan), AttentionError> {
        let checked = check(self, q, [k, v], placement)?;
        let plan = Plan::new(self, &checked, placement, (q, [k, v]))?;
        Ok((checked, plan))
    }

    /// Each input is a batch or a pack.
    fn run<const Q: usize, const K: usize>(
        &self,
        q: Tensor<Q>,
        [k, v]: [Tensor<K>; 2],
        placement: &Placement,
        wants_lse: bool,
    ) -> Attended<Q> {
        let (mut checked, plan) = self.prepare(&q, [&k, &v], placement)?;
        draw_seed(&mut checked.program);
        Ok(match plan.fused {
            #[cfg(feature = "cubecl")]
            Some(plan) => {
                let tables = self.mask.as_ref().map(Mask::tables).unwrap_or_default();
                crate::op::attend(checked, plan, tables, placement, q, [k, v], wants_lse)
            }
            _ => {
                let (out, lse) = reference::attend(&checked, placement, [as_batch(q), as_batch(k), as_batch(v)]);
                (with_axes(out), wants_lse.then_some(lse))
            }
        })
    }

    fn run_packed(&self, [q, k, v]: [Tensor<3>; 3], packing: &Packing, wants_lse: bool) -> Attended<3> {
        packing.check_tokens(q.dims()[0], k.dims()[0])?;
        self.run(q, [k, v], &packing.placement, wants_lse)
    }

    fn run_cached(&self, q: Tensor<3>, keys: &CachedKeys, wants_lse: bool) -> Attended<3> {
        let (pools, placement) = keys.resolve(q.dims()[0])?;
        self.run(q, pools, &placement, wants_lse)
    }
}

/// The output and, if it is wanted, the log-sum-exp with the axes of a batch.
type Attended<const Q: usize> = Result<(Tensor<Q>, Option<Tensor<3>>), AttentionError>;

#[track_caller]
fn with_lse<const Q: usize>(attended: Attended<Q>) -> (Tensor<Q>, Tensor<3>) {
    let (out, lse) = or_panic(attended);
    (out, lse.expect("the log-sum-exp was asked for").cast(DType::F32))
}

#[track_caller]
fn with_packed_lse(attended: Attended<3>) -> (Tensor<3>, Tensor<2>) {
    let (out, lse) = with_lse(attended);
    (out, packed_lse(lse))
}

#[track_caller]
fn or_panic<T>(result: Result<T, AttentionError>) -> T {
    match result {
        Ok(value) => value,
        Err(error) => panic!("attention: {error}"),
    }
}
