//! The fused calls of an attention, and their plans.

use crate::{
    Attention, AttentionError, CachedKeys, Packing, Plan,
    axes::{as_batch, packed_lse, shared_keys, with_axes},
    check::{Checked, check},
    dropout::draw_seed,
    placement::Placement,
    reference,
    warning::warn_once,
};
use burn::tensor::{DType, Tensor};

/// A value of each row that a call gives beside its output.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Extra {
    Lse,
    MaxScore,
}

impl Attention {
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
    /// is reported when its result is read. On an NVIDIA GPU, the first call of a new rule, or of a new class
    /// of lengths, waits for its forward kernels to compile.
    pub fn try_forward(&self, q: Tensor<4>, k: Tensor<4>, v: Tensor<4>) -> Result<Tensor<4>, AttentionError> {
        self.run_batch(q, [k, v], None).map(|(out, _)| out)
    }

    /// The output and the natural log-sum-exp of each row, `[B, Hq, Sq]` in f32. It includes the
    /// sinks, and without those is minus infinity for a row with no visible key. Both are differentiable.
    ///
    /// # Panics
    ///
    /// Where [`try_forward`](Self::try_forward) returns an error.
    #[track_caller]
    pub fn forward_with_lse(&self, q: Tensor<4>, k: Tensor<4>, v: Tensor<4>) -> (Tensor<4>, Tensor<3>) {
        with_extra(self.run_batch(q, [k, v], Some(Extra::Lse)))
    }

    /// The output and each row's largest visible score, `[B, Hq, Sq]` in f32, as QK-clip needs it. That is the score
    /// after the scale, the rules and the bias. It leaves out the sinks, is minus infinity for a row with no visible key,
    /// and has no gradient. The kernels hold it anyway.
    ///
    /// # Panics
    ///
    /// Where [`try_forward`](Self::try_forward) returns an error.
    #[track_caller]
    pub fn forward_with_max_score(&self, q: Tensor<4>, k: Tensor<4>, v: Tensor<4>) -> (Tensor<4>, Tensor<3>) {
        with_extra(self.run_batch(q, [k, v], Some(Extra::MaxScore)))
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
        self.run_packed([q, k, v], packing, None).map(|(out, _)| out)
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
        with_packed_extra(self.run_packed([q, k, v], packing, Some(Extra::Lse)))
    }

    /// As [`forward_with_max_score`](Self::forward_with_max_score), for a pack. The scores are `[Tq, Hq]`.
    ///
    /// # Panics
    ///
    /// Where [`try_forward_packed`](Self::try_forward_packed) returns an error.
    #[track_caller]
    pub fn forward_packed_with_max_score(
        &self,
        q: Tensor<3>,
        k: Tensor<3>,
        v: Tensor<3>,
        packing: &Packing,
    ) -> (Tensor<3>, Tensor<2>) {
        with_packed_extra(self.run_packed([q, k, v], packing, Some(Extra::MaxScore)))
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
        self.run_cached(q, keys, None).map(|(out, _)| out)
    }

    /// As [`forward_cached`](Self::forward_cached), and the log-sum-exp of each row, `[tokens, Hq]` in f32.
    ///
    /// # Panics
    ///
    /// Where [`try_forward_cached`](Self::try_forward_cached) returns an error.
    #[track_caller]
    pub fn forward_cached_with_lse(&self, q: Tensor<3>, keys: &CachedKeys) -> (Tensor<3>, Tensor<2>) {
        with_packed_extra(self.run_cached(q, keys, Some(Extra::Lse)))
    }

    /// Says which kernels a call would run, and why. It launches nothing. The backward pass must fit only if
    /// autodiff tracks an input.
    pub fn plan(&self, q: &Tensor<4>, k: &Tensor<4>, v: &Tensor<4>) -> Result<Plan, AttentionError> {
        self.prepare(q, shared_keys(q, [k.clone(), v.clone()]).each_ref(), &Placement::DENSE).map(|(_, plan)| plan)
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
        extra: Option<Extra>,
    ) -> Attended<Q> {
        let (mut checked, plan) = self.prepare(&q, [&k, &v], placement)?;
        draw_seed(&mut checked.program);
        Ok(match plan.fused {
            #[cfg(feature = "cubecl")]
            Some(plan) => self.fused(checked, plan, placement).attend(q, [k, v], extra),
            _ => {
                if let Some(engine) = self.engine {
                    warn_once(format!(
                        "attention runs unfused, and not on the {engine} engine that it was given, since the backend is not CubeCL's"
                    ));
                }
                let inputs = [as_batch(q), as_batch(k), as_batch(v)];
                let (out, rows) = reference::attend(&checked, placement, inputs, extra.unwrap_or(Extra::Lse));
                (with_axes(out), extra.and(Some(rows)))
            }
        })
    }

    #[cfg(feature = "cubecl")]
    pub(crate) fn fused<'a>(
        &self,
        checked: Checked,
        plan: burn_flash_attention_kernels::plan::Plan,
        placement: &'a Placement,
    ) -> crate::op::Fused<'a> {
        if plan.is_fallback() {
            warn_once(format!(
                "attention runs without tensor cores, many times more slowly, on the {plan}. Pass `.engine(Engine::Portable)` if that is meant"
            ));
        }
        let tables = self.mask.as_ref().map(crate::Mask::tables).unwrap_or_default();
        crate::op::Fused { checked, plan, tables, placement }
    }

    fn run_batch(&self, q: Tensor<4>, keys: [Tensor<4>; 2], extra: Option<Extra>) -> Attended<4> {
        let keys = shared_keys(&q, keys);
        self.run(q, keys, &Placement::DENSE, extra)
    }

    fn run_packed(&self, [q, k, v]: [Tensor<3>; 3], packing: &Packing, extra: Option<Extra>) -> Attended<3> {
        packing.check_tokens(q.dims()[0], k.dims()[0])?;
        self.run(q, [k, v], &packing.placement, extra)
    }

    fn run_cached(&self, q: Tensor<3>, keys: &CachedKeys, extra: Option<Extra>) -> Attended<3> {
        let (pools, placement) = keys.resolve(q.dims()[0])?;
        self.run(q, pools, &placement, extra)
    }
}

/// The output and, if it is wanted, an [`Extra`] with the axes of a batch.
type Attended<const Q: usize> = Result<(Tensor<Q>, Option<Tensor<3>>), AttentionError>;

#[track_caller]
fn with_extra<const Q: usize>(attended: Attended<Q>) -> (Tensor<Q>, Tensor<3>) {
    let (out, rows) = or_panic(attended);
    (out, rows.expect("it was asked for").cast(DType::F32))
}

#[track_caller]
fn with_packed_extra(attended: Attended<3>) -> (Tensor<3>, Tensor<2>) {
    let (out, rows) = with_extra(attended);
    (out, packed_lse(rows))
}

#[track_caller]
pub(crate) fn or_panic<T>(result: Result<T, AttentionError>) -> T {
    match result {
        Ok(value) => value,
        Err(error) => panic!("attention: {error}"),
    }
}
