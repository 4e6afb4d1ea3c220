//! What happens to q and k between their projections and the attention.

mod unfused;

use crate::{
    AttentionError, CacheError, Step,
    calls::or_panic,
    check::{check_devices, check_size},
};
use burn::tensor::{DType, Device, Int, Tensor};

/// A unit of the kernel holds a sixteenth of a head. Wider ones take Burn's ops.
#[cfg(feature = "cubecl")]
const WIDEST_FUSED_HEAD: usize = 1024;

/// Rotary positions, with an RMS norm of each head before them and a cast after them. On an NVIDIA GPU and on CubeCL's CPU
/// runtime that is one launch for q and k together, and one for their gradients. The same launch can append to a cache. It computes in f32.
///
/// ```
/// # use burn::tensor::{DType, Device, Int, Tensor};
/// use burn_flash_attention::Rotary;
///
/// # let device = Device::flex();
/// // Two pairs turn, which are the first four of eight channels.
/// let rotary = Rotary::new(Tensor::from_data([1.0, 0.01], &device))
///     .query_norm(Tensor::ones([8], &device), 1e-6)
///     .cast(DType::BF16);
/// let (q, k) = (Tensor::<3>::ones([3, 4, 8], &device), Tensor::<3>::ones([3, 2, 8], &device));
/// let (q, k) = rotary.forward(q, k, Tensor::<1, Int>::from_data([0, 1, 2], &device));
/// assert_eq!((q.dims(), k.dtype()), ([3, 4, 8], DType::BF16));
/// ```
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Rotary {
    frequencies: Option<Tensor<1>>,
    is_interleaved: bool,
    /// The gain and the epsilon for q, and those for k.
    norms: [Option<(Tensor<1>, f64)>; 2],
    dtype: Option<DType>,
}

impl Rotary {
    /// Pair `i` turns by `frequencies[i]` radians for each position. By default it is the channels `i` and `i + pairs`, as
    /// in Hugging Face's checkpoints of Llama. Any channels past the pairs stay as they are. Keep the frequencies in f32.
    pub fn new(frequencies: Tensor<1>) -> Self {
        Self { frequencies: Some(frequencies), ..Self::default() }
    }

    /// Nothing turns, which leaves the norms, the cast and the append.
    pub fn off() -> Self {
        Self::default()
    }

    /// Makes pair `i` the channels `2i` and `2i + 1`, as in GPT-J, GLM and DeepSeek.
    pub fn interleaved(self, is_interleaved: bool) -> Self {
        Self { is_interleaved, ..self }
    }

    /// Each head of q is first divided by `sqrt(mean(q^2) + epsilon)` and multiplied by `gain`, `[head size]`.
    pub fn query_norm(mut self, gain: Tensor<1>, epsilon: f64) -> Self {
        self.norms[0] = Some((gain, epsilon));
        self
    }

    /// As [`query_norm`](Self::query_norm), for k.
    pub fn key_norm(mut self, gain: Tensor<1>, epsilon: f64) -> Self {
        self.norms[1] = Some((gain, epsilon));
        self
    }

    /// The type of the results, if not that of the inputs.
    pub fn cast(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    /// q is `[tokens, Hq, D]`, k is `[tokens, Hkv, D]`, and `positions` is `[tokens]`. Flatten a batch into its tokens.
    /// It is differentiable in q, k and the gains, and through Burn's ops in the frequencies.
    ///
    /// # Panics
    ///
    /// Where [`try_forward`](Self::try_forward) returns an error.
    #[track_caller]
    pub fn forward(&self, q: Tensor<3>, k: Tensor<3>, positions: Tensor<1, Int>) -> (Tensor<3>, Tensor<3>) {
        or_panic(self.try_forward(q, k, positions))
    }

    /// As [`forward`](Self::forward), with bad input as an error.
    pub fn try_forward(
        &self,
        q: Tensor<3>,
        k: Tensor<3>,
        positions: Tensor<1, Int>,
    ) -> Result<(Tensor<3>, Tensor<3>), AttentionError> {
        self.check(&q, &k, &positions)?;
        let dtype = self.dtype.unwrap_or(q.dtype());
        if [&q, &k].iter().any(|heads| heads.dims().contains(&0)) {
            return Ok([q, k].map(|heads| crate::linear::cast(heads, dtype)).into());
        }
        #[cfg(feature = "cubecl")]
        if let Some(turned) = self.fused(&q, &positions) {
            return Ok(turned.forward([q, k], dtype).into());
        }
        Ok(self.unfused([q, k], positions, dtype).into())
    }

    /// As [`forward`](Self::forward) for the tokens of a `step`, and then [`Step::write`] of k and v into `layer`. Gives q, on
    /// the cache's device and in its type. `positions` are usually [the step's](Step::positions). There is no gradient.
    pub fn forward_cached(
        &self,
        [q, k, v]: [Tensor<3>; 3],
        positions: Tensor<1, Int>,
        step: &Step,
        layer: usize,
    ) -> Result<Tensor<3>, CacheError> {
        self.check(&q, &k, &positions)?;
        let (device, dtype) = step.storage();
        if let Some(asked) = self.dtype.filter(|&asked| asked != dtype) {
            return Err(misfit(format!("the `cast` is to {asked:?}, and the cache is {dtype:?}; leave it out")).into());
        }
        check_devices(&q.device(), [("v", v.device())].into_iter())?;
        let gains = self.norms.iter().flatten().map(|(gain, _)| gain).chain(&self.frequencies);
        if [&q, &k, &v].into_iter().any(Tensor::is_tracked) || gains.into_iter().any(Tensor::is_tracked) {
            return Err(AttentionError::GradientThroughCache { tensor: "q, k, v or a gain" }.into());
        }
        let is_beside = |other: &Device| other.clone().without_autodiff() == *device;
        #[cfg(feature = "cubecl")]
        if is_beside(&q.device())
            && step.has_plain_pools()
            && v.dtype().is_float()
            && !q.dims().contains(&0)
            && v.dims()[2] <= WIDEST_FUSED_HEAD
            && let Some(turned) = self.fused(&q, &positions)
        {
            return step.write_with(layer, [k.dims(), v.dims()], |pools, places| {
                turned.forward_into([q, k, v], pools, places)
            });
        }
        let (q, k) = self.clone().cast(dtype).try_forward(q, k, positions)?;
        let moved = |heads: Tensor<3>| {
            if is_beside(&heads.device()) {
                heads.without_autodiff()
            } else {
                heads.without_autodiff().to_device(device)
            }
        };
        step.write(layer, moved(k), moved(crate::linear::cast(v, dtype)))?;
        Ok(moved(q))
    }

    /// If the kernel can take the call.
    #[cfg(feature = "cubecl")]
    fn fused(&self, q: &Tensor<3>, positions: &Tensor<1, Int>) -> Option<crate::op::Turned> {
        let Self { frequencies, is_interleaved, norms, .. } = self.clone();
        let suits = q.dims()[2] <= WIDEST_FUSED_HEAD && !frequencies.iter().any(Tensor::is_tracked);
        (suits && crate::op::takes_layer_kernels(&q.device())).then(|| crate::op::Turned {
            positions: positions.clone(),
            frequencies,
            is_interleaved,
            norms,
        })
    }

    fn check(&self, q: &Tensor<3>, k: &Tensor<3>, positions: &Tensor<1, Int>) -> Result<(), AttentionError> {
        let ([tokens, heads, size], [given]) = (q.dims(), positions.dims());
        if [k.dims()[0], given] != [tokens; 2] || k.dims()[2] != size {
            let (q, k) = (q.dims(), k.dims());
            return Err(misfit(format!(
                "q is {q:?}, k is {k:?} and there are {given} positions; their tokens and head sizes must agree"
            )));
        }
        check_size("number of tokens times the head count", tokens.saturating_mul(heads.max(k.dims()[1])))?;
        if let Some(dtype) = [q.dtype()].into_iter().chain(self.dtype).find(|dtype| !dtype.is_float()) {
            return Err(misfit(format!("{dtype:?} is not a float type")));
        }
        if q.dtype() != k.dtype() {
            return Err(misfit(format!("q is {:?} and k is {:?}; `cast` one of them", q.dtype(), k.dtype())));
        }
        match self.frequencies.as_ref().map(|frequencies| frequencies.dims()[0]) {
            Some(pairs) if pairs == 0 || 2 * pairs > size => {
                return Err(misfit(format!(
                    "there are {pairs} frequencies for heads of {size}; pass 1 to {}, or use `Rotary::off`",
                    size / 2
                )));
            }
            None if self.is_interleaved => {
                return Err(misfit("it is `interleaved`, but nothing turns; leave that out".into()));
            }
            _ => (),
        }
        for (gain, epsilon) in self.norms.iter().flatten() {
            if gain.dims() != [size] || !(*epsilon >= 0.0 && epsilon.is_finite()) {
                let gains = gain.dims()[0];
                return Err(misfit(format!(
                    "a norm has {gains} gains and an epsilon of {epsilon}; pass {size} and a small positive number"
                )));
            }
        }
        let vectors = || {
            self.norms
                .iter()
                .flatten()
                .map(|(gain, _)| ("a gain", gain))
                .chain(self.frequencies.iter().map(|all| ("the frequencies", all)))
        };
        if let Some((tensor, _)) = vectors().find(|(_, vector)| !vector.dtype().is_float()) {
            return Err(AttentionError::Quantized { tensor });
        }
        let inputs = [("q", q.device()), ("k", k.device()), ("the positions", positions.device())];
        check_devices(&q.device(), inputs.into_iter().chain(vectors().map(|(name, vector)| (name, vector.device()))))
    }
}

fn misfit(reason: String) -> AttentionError {
    AttentionError::Rotary { reason }
}
