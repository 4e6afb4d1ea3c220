//! `attention`, against the function of Burn's that it stands in for.

use crate::{
    harness::{Array, Target, launched},
    masks::bools,
};
use burn::tensor::{Bool, DType, Device, Tensor, module, ops::AttentionModuleOptions};
use burn_flash_attention::attention;

tests! {
    Host: every_option, broadcast_batches_and_heads;
    Portable: every_option, broadcast_batches_and_heads, stays_fused_in_training;
}

type Function = fn(
    Tensor<4>,
    Tensor<4>,
    Tensor<4>,
    Option<Tensor<4, Bool>>,
    Option<Tensor<4>>,
    AttentionModuleOptions,
) -> Tensor<4>;

const ALL_OPTIONS: AttentionModuleOptions =
    AttentionModuleOptions { scale: Some(0.4), softcap: Some(2.0), is_causal: true };

struct Call {
    /// Of q, and of k and v.
    shapes: [[usize; 4]; 2],
    has_mask: bool,
    has_bias: bool,
    options: AttentionModuleOptions,
}

impl Call {
    /// The output, then the gradients.
    fn results(&self, function: Function, device: &Device, dtype: DType) -> Vec<Tensor<4>> {
        let [q, kv] = self.shapes;
        let pairs = [q[0].max(kv[0]), q[1].max(kv[1]), q[2], kv[2]];
        let random = |shape: [usize; 4], seed| Array::random(&shape, seed).tensor::<4>(device, dtype);
        let leaves = [(q, 1), (kv, 2), (kv, 3), (pairs, 4)].map(|(shape, seed)| random(shape, seed).require_grad());
        let mut hidden: Vec<bool> = Array::random(&pairs, 5).values.iter().map(|&value| value > 0.5).collect();
        hidden[..pairs[3]].fill(true);
        let mask = self.has_mask.then(|| bools(&hidden, pairs, device));
        let [q, k, v, bias] = leaves.clone();
        let out = function(q, k, v, mask, self.has_bias.then_some(bias), self.options);
        let gradients = (out.clone() * random(out.dims(), 6)).backward();
        [out].into_iter().chain(leaves.iter().filter_map(|leaf| leaf.grad(&gradients))).collect()
    }

    fn assert_same_as_burn(&self, target: &Target) {
        // This function has no `precision`, and a GPU would multiply f32 in TF32.
        let dtype = if target.is_gpu { DType::F64 } else { DType::F32 };
        let expected = self.results(module::attention, &Target::reference().device, DType::F32);
        let got = self.results(attention, &target.device, dtype);
        assert_eq!(got.len(), expected.len());
        for (number, (got, expected)) in
            got.into_iter().map(Array::of).zip(expected.into_iter().map(Array::of)).enumerate()
        {
            assert_eq!(got.shape, expected.shape);
            // Burn gives the bias a gradient of NaN in the row that has no key.
            let expected = expected.map(|value| if number == 4 && value.is_nan() { 0.0 } else { value });
            // Both sum a hundred terms or so in f32.
            let allowed = 1e-5 * expected.largest();
            let is_close =
                got.values.iter().zip(&expected.values).all(|(got, expected)| (got - expected).abs() <= allowed);
            assert!(
                is_close,
                "result {number} with {:?}, mask {}, bias {}",
                self.options, self.has_mask, self.has_bias
            );
        }
    }
}

fn every_option(target: &Target) {
    for choice in 0..32 {
        let [has_mask, has_bias, has_scale, has_softcap, is_causal] = [1, 2, 4, 8, 16].map(|bit| choice & bit != 0);
        let options = AttentionModuleOptions {
            scale: ALL_OPTIONS.scale.filter(|_| has_scale),
            softcap: ALL_OPTIONS.softcap.filter(|_| has_softcap),
            is_causal,
        };
        Call { shapes: [[2, 2, 40, 16], [2, 2, 70, 16]], has_mask, has_bias, options }.assert_same_as_burn(target);
    }
}

fn broadcast_batches_and_heads(target: &Target) {
    for shapes in [[[2, 3, 9, 16], [1, 1, 20, 16]], [[1, 1, 9, 16], [2, 3, 20, 16]], [[1, 3, 9, 16], [2, 1, 20, 16]]] {
        Call { shapes, has_mask: false, has_bias: false, options: Default::default() }.assert_same_as_burn(target);
    }
}

fn stays_fused_in_training(target: &Target) {
    let call = Call { shapes: [[2, 2, 40, 16], [2, 2, 70, 16]], has_mask: true, has_bias: true, options: ALL_OPTIONS };
    let (_results, kernels) = launched(target, || call.results(attention, &target.device, DType::F32));
    let expected = match target.is_gpu {
        true => ["attention_ampere_forward", "attention_ampere_backward"],
        false => ["attention_portable_forward", "attention_portable_backward_kv"],
    };
    assert!(expected.iter().all(|name| kernels.contains(name)), "{kernels:?}");
    assert!(!kernels.iter().any(|name| name.contains("matmul")), "{kernels:?}");
}
