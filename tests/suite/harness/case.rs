//! The inputs of a test, and running them forward and backward.

use super::{Array, Meaning, Target, accuracy::Quantity, assert_equal, device::dirty_memory, oracle::solve};
use burn::tensor::{DType, Device, Gradients, Tensor};
use burn_flash_attention::{Attention, Precision};
use std::cell::RefCell;

#[derive(Clone)]
pub struct Case {
    pub q: Array,
    pub k: Array,
    pub v: Array,
    pub out_gradient: Array,
    pub lse_gradient: Option<Array>,
    /// What the rules read. They are f32 on the device.
    pub learned: Vec<Array>,
    pub dtype: DType,
    pub scale: Option<f64>,
    pub precision: Precision,
}

/// The outputs, and the gradients under the names of their tensors.
#[derive(Clone)]
pub struct Results {
    pub out: Array,
    pub lse: Array,
    pub q: Array,
    pub k: Array,
    pub v: Array,
    pub learned: Vec<Array>,
    /// What the operands of f32 products were rounded to on the way.
    pub rounding: Precision,
}

impl Results {
    /// From the output, the log-sum-exp and the gradients of q, k and v, all of 16-bit tensors.
    pub fn new(out: Array, lse: Array, [q, k, v]: [Array; 3]) -> Self {
        Self { out, lse, q, k, v, learned: Vec::new(), rounding: Precision::Exact }
    }

    #[track_caller]
    pub fn assert_equal(&self, expected: &Self) {
        self.named().zip(expected.named()).for_each(|((_, got), (_, expected))| assert_equal(got, expected));
    }

    pub fn named(&self) -> impl Iterator<Item = (Quantity, &Array)> {
        let fixed = [Quantity::Out, Quantity::Lse, Quantity::Dq, Quantity::Dk, Quantity::Dv];
        let names = fixed.into_iter().chain((0..).map(Quantity::DLearned));
        names.zip([&self.out, &self.lse, &self.q, &self.k, &self.v].into_iter().chain(&self.learned))
    }
}

type ReadGradient = Box<dyn Fn(&Gradients) -> Option<Array>>;

/// Puts a case's learned arrays on the device, at whatever rank the caller names.
pub struct Learned<'a> {
    arrays: &'a [Array],
    pub device: &'a Device,
    gradients: RefCell<Vec<Option<ReadGradient>>>,
}

impl Learned<'_> {
    pub fn get<const D: usize>(&self, number: usize) -> Tensor<D> {
        let tensor = self.arrays[number].tensor::<D>(self.device, DType::F32).require_grad();
        let leaf = tensor.clone();
        let earlier = self.gradients.borrow_mut()[number].replace(Box::new(move |all| leaf.grad(all).map(Array::of)));
        assert!(earlier.is_none(), "a second leaf would split the gradient");
        tensor
    }
}

impl Case {
    /// Random self-attention on `[batch, heads, length, head size]`.
    pub fn new(shape: [usize; 4], dtype: DType) -> Self {
        Self::cross(shape, [shape[1], shape[2], shape[3]], dtype)
    }

    /// With the heads, length and head size of v apart from q's.
    pub fn cross(q: [usize; 4], [key_heads, keys, value_size]: [usize; 3], dtype: DType) -> Self {
        let [batch, heads, queries, size] = q;
        let random = |shape: [usize; 4], seed| Array::random(&shape, seed).rounded(dtype);
        Self {
            q: random(q, 1),
            k: random([batch, key_heads, keys, size], 2),
            v: random([batch, key_heads, keys, value_size], 3),
            out_gradient: random([batch, heads, queries, value_size], 4),
            lse_gradient: None,
            learned: Vec::new(),
            dtype,
            scale: None,
            precision: Precision::default(),
        }
    }

    /// With q zero and value row `j` all `j + 1`, an output is the mean of `j + 1` over the visible keys.
    pub fn ramp(self) -> Self {
        Self { q: self.q.map(|_| 0.0), v: Array::from_fn(self.v.dims(), |[_, _, row, _]| row as f64 + 1.0), ..self }
    }

    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    pub fn with_lse_gradient(self) -> Self {
        Self { lse_gradient: Some(Array::random(&self.q.shape[..3], 5).rounded(DType::F32)), ..self }
    }

    pub fn learning(mut self, array: Array) -> Self {
        self.learned.push(array.rounded(DType::F32));
        self
    }

    pub fn learning_random(self, shape: &[usize]) -> Self {
        let seed = 10 + self.learned.len() as u64;
        self.learning(Array::random(shape, seed))
    }

    pub fn run(&self, target: &Target, attention: &Attention) -> Results {
        self.run_learned(target, |_| attention.clone())
    }

    pub fn run_learned(&self, target: &Target, build: impl FnOnce(&Learned<'_>) -> Attention) -> Results {
        self.run_with(target, |learned, [q, k, v]| {
            let attention = target.forced(build(learned)).precision(self.precision);
            self.scale.into_iter().fold(attention, Attention::scale).forward_with_lse(q, k, v)
        })
    }

    /// Runs any function of q, k and v that should come to an attention.
    pub fn run_with(
        &self,
        target: &Target,
        attend: impl FnOnce(&Learned<'_>, [Tensor<4>; 3]) -> (Tensor<4>, Tensor<3>),
    ) -> Results {
        let device = &target.device;
        let leaves = [&self.q, &self.k, &self.v].map(|array| array.tensor::<4>(device, self.dtype).require_grad());
        let incoming = self.out_gradient.tensor::<4>(device, self.dtype);
        let readers = RefCell::new(self.learned.iter().map(|_| None).collect());
        let learned = Learned { arrays: &self.learned, device, gradients: readers };
        dirty_memory(target, [&self.q, &self.k, &self.v, &self.out_gradient].map(|array| array.values.len()));

        let (out, lse) = attend(&learned, leaves.clone());
        assert_eq!((out.dtype(), lse.dtype()), (self.dtype, DType::F32));
        let weighted = out.clone() * incoming;
        let gradients = match &self.lse_gradient {
            None => weighted.backward(),
            Some(to_lse) => {
                let both = [weighted.cast(DType::F32).flatten::<1>(0, 3), lse.clone().flatten(0, 2)];
                let [weighted, lse] = both;
                let to_lse = to_lse.tensor::<3>(device, DType::F32).flatten(0, 2);
                Tensor::cat(vec![weighted, lse * to_lse], 0).backward()
            }
        };
        let [q, k, v] = leaves.map(|leaf| Array::of(leaf.grad(&gradients).expect("every input has a gradient")));
        // A tensor that no score depends on has no gradient, which is as good as zeros.
        let read = |(reader, array): (Option<ReadGradient>, &Array)| {
            reader.and_then(|read| read(&gradients)).unwrap_or_else(|| array.map(|_| 0.0))
        };
        let learned = learned.gradients.into_inner().into_iter().zip(&self.learned).map(read).collect();
        Results {
            out: Array::of(out),
            lse: Array::of(lse),
            q,
            k,
            v,
            learned,
            rounding: target.rounding(self.dtype, self.precision),
        }
    }

    /// The ways in which `results` break the accuracy rule.
    pub fn faults(&self, results: &Results, meaning: &Meaning<'_>) -> Vec<String> {
        solve(self, meaning, results.rounding)
            .iter()
            .zip(results.named())
            .filter_map(|(truth, (_, got))| truth.fault(got))
            .collect()
    }

    #[track_caller]
    pub fn assert_meets(&self, results: &Results, meaning: &Meaning<'_>) {
        self.assert_none(self.faults(results, meaning));
    }

    /// For a call that has no backward pass.
    pub fn output_faults(
        &self,
        target: &Target,
        (out, lse): (Tensor<4>, Tensor<3>),
        meaning: &Meaning<'_>,
    ) -> Vec<String> {
        let truths = solve(self, meaning, target.rounding(self.dtype, self.precision));
        truths.iter().zip([Array::of(out), Array::of(lse)]).filter_map(|(truth, got)| truth.fault(&got)).collect()
    }

    #[track_caller]
    pub fn assert_outputs_meet(&self, target: &Target, outputs: (Tensor<4>, Tensor<3>), meaning: &Meaning<'_>) {
        self.assert_none(self.output_faults(target, outputs, meaning));
    }

    #[track_caller]
    fn assert_none(&self, faults: Vec<String>) {
        assert!(
            faults.is_empty(),
            "{:?} q {:?}, v {:?}:\n{}",
            self.dtype,
            self.q.shape,
            self.v.shape,
            faults.join("\n")
        );
    }

    #[track_caller]
    pub fn verify(&self, target: &Target, attention: &Attention, meaning: &Meaning<'_>) {
        self.assert_meets(&self.run(target, attention), meaning);
    }

    #[track_caller]
    pub fn verify_learned(
        &self,
        target: &Target,
        build: impl FnOnce(&Learned<'_>) -> Attention,
        meaning: &Meaning<'_>,
    ) {
        self.assert_meets(&self.run_learned(target, build), meaning);
    }
}
