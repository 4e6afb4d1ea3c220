//! Checking and timing our side of a case.

use crate::{backward_from::seeded, cases::Case};
use burn::tensor::{DType, Device, Distribution, Tensor};
use burn_flash_attention::Attention;
use std::time::{Duration, Instant};

const WARM_UP_CALLS: usize = 3;
/// The card throttles under sustained load, so each side starts from a rest.
const REST: Duration = Duration::from_millis(300);
const BATCHES: usize = 5;
pub const CALLS: usize = 10;

/// bf16 rounds to 2^-9, and a result passes through a few such roundings.
const LARGEST_RELATIVE_ERROR: f32 = 1e-2;

pub fn sync(device: &Device) {
    device.sync().expect("the device has not faulted");
}

/// The median time of one `call`, in milliseconds. What `prepare` makes for each call is not timed.
pub fn median_ms<P, R>(device: &Device, calls: usize, prepare: impl Fn() -> P, call: impl Fn(P) -> R) -> f64 {
    let batch = |calls: usize| {
        let prepared: Vec<P> = (0..calls).map(|_| prepare()).collect();
        sync(device);
        let start = Instant::now();
        // Fusion skips work whose results are dropped, so they are held until the end.
        let results: Vec<R> = prepared.into_iter().map(&call).collect();
        sync(device);
        let elapsed = start.elapsed();
        drop(results);
        elapsed.as_secs_f64() * 1e3 / calls as f64
    };
    batch(WARM_UP_CALLS);
    std::thread::sleep(REST);
    median((0..BATCHES).map(|_| batch(calls)).collect())
}

pub fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

fn norm<const D: usize>(tensor: Tensor<D>) -> f32 {
    tensor.cast(DType::F32).square().sum().into_scalar::<f32>().sqrt()
}

pub fn assert_close<const D: usize>(what: &str, got: Tensor<D>, expected: Tensor<D>) {
    assert_within(what, got, expected, LARGEST_RELATIVE_ERROR);
}

pub fn assert_within<const D: usize>(what: &str, got: Tensor<D>, expected: Tensor<D>, most: f32) {
    // With one key, the gradients of q and k are zero but for rounding.
    let floor = 1e-3 * (expected.shape().num_elements() as f32).sqrt();
    let error = norm(got - expected.clone()) / norm(expected).max(floor);
    assert!(error < most, "{what} is off by {error}");
}

fn first_head(tensor: Tensor<4>) -> Tensor<4> {
    tensor.slice([0..1, 0..1])
}

/// q, k, v and the incoming gradient.
pub struct Tensors(pub [Tensor<4>; 4]);

impl Tensors {
    pub fn random(shape: [usize; 4], dtype: DType, device: &Device) -> Self {
        Self(std::array::from_fn(|_| Tensor::random(shape, Distribution::Normal(0.0, 1.0), (device, dtype))))
    }

    /// The same tensors on an autodiff device.
    pub fn training(&self) -> Self {
        Self(self.0.clone().map(Tensor::autodiff))
    }

    fn device(&self) -> Device {
        self.0[0].device()
    }

    pub fn forward(&self, attention: &Attention) -> Tensor<4> {
        let [q, k, v, _] = self.0.clone();
        attention.forward(q, k, v)
    }

    /// The output, the leaves, and a loss whose backward pass starts from the incoming gradient.
    fn tracked(
        &self,
        attend: impl Fn(Tensor<4>, Tensor<4>, Tensor<4>) -> Tensor<4>,
    ) -> (Tensor<4>, [Tensor<4>; 3], Tensor<1>) {
        let leaves: [Tensor<4>; 3] = std::array::from_fn(|input| self.0[input].clone().autodiff().require_grad());
        let [q, k, v] = leaves.clone();
        let out = attend(q, k, v);
        (out.clone().inner(), leaves, seeded(out, self.0[3].clone()))
    }

    /// The output and the gradients of q, k and v.
    pub fn results(&self, attend: impl Fn(Tensor<4>, Tensor<4>, Tensor<4>) -> Tensor<4>) -> [Tensor<4>; 4] {
        let (out, leaves, loss) = self.tracked(attend);
        let gradients = loss.backward();
        let [q, k, v] = leaves.map(|leaf| leaf.grad(&gradients).expect("every input has a gradient"));
        [out, q, k, v]
    }

    /// The reference's results for the first head.
    pub fn expected(&self, case: &Case) -> [Tensor<4>; 4] {
        let small = (case.attention)(1, 1, &self.device());
        self.seed();
        Self(self.0.clone().map(first_head)).results(|q, k, v| small.reference(q, k, v))
    }

    /// Gives the next dropout a known pattern.
    fn seed(&self) {
        sync(&self.device());
        self.device().seed(0);
    }

    /// Compares the first head with what is `expected`, and makes sure that the others are finite.
    pub fn check(&self, case: &Case, attention: &Attention, expected: [Tensor<4>; 4]) {
        self.seed();
        for ((name, got), expected) in
            ["out", "dq", "dk", "dv"].into_iter().zip(self.results(|q, k, v| attention.forward(q, k, v))).zip(expected)
        {
            assert!(norm(got.clone()).is_finite(), "{}: {name} is not finite", case.name);
            assert_close(&format!("{}: {name}", case.name), first_head(got), expected);
        }
    }

    /// `attention` is called anew for each call.
    pub fn forward_ms(&self, attention: impl Fn() -> Attention) -> f64 {
        median_ms(&self.device(), CALLS, || (), |()| self.forward(&attention()))
    }

    pub fn backward_ms(&self, attention: &Attention) -> f64 {
        median_ms(
            &self.device(),
            CALLS,
            || self.tracked(|q, k, v| attention.forward(q, k, v)).2,
            |loss| loss.backward(),
        )
    }
}
