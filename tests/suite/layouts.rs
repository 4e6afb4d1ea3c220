//! Strided inputs and incoming gradients, and the memory order of results.

use crate::{
    backward_from::seeded,
    harness::{Array, Case, Meaning, Results, Target, launched},
};
use burn::tensor::{DType, Distribution, Int, Tensor, TensorData, s};
use burn_flash_attention::{Attention, Mask};

tests! {
    All: inputs_in_any_strides, keys_broadcast_over_the_batch;
    Engines: incoming_gradient_in_any_strides, strided_documents, strided_documents_on_a_small_card;
}

/// Views of the same values in other strides.
pub fn views() -> [fn(Tensor<4>) -> Tensor<4>; 5] {
    fn stored_as(tensor: Tensor<4>, a: usize, b: usize) -> Tensor<4> {
        let swapped = tensor.swap_dims(a, b);
        let shape = swapped.dims();
        swapped.flatten::<1>(0, 3).reshape(shape).swap_dims(a, b)
    }
    fn sliced(tensor: Tensor<4>, margin: usize) -> Tensor<4> {
        let [batch, heads, length, size] = tensor.dims();
        let nan = Tensor::full([batch, heads, length, margin], f32::NAN, (&tensor.device(), tensor.dtype()));
        Tensor::cat(vec![nan.clone(), tensor, nan], 3).slice(s![.., .., .., margin..margin + size])
    }
    [
        |tensor| stored_as(tensor, 1, 2),
        |tensor| stored_as(tensor, 0, 2),
        |tensor| stored_as(tensor, 2, 3),
        |tensor| sliced(tensor, 128),
        |tensor| sliced(tensor, 3),
    ]
}

fn inputs_in_any_strides(target: &Target) {
    let case = Case::cross([2, 4, 70, 40], [2, 90, 24], target.dtype());
    let attention = target.forced(Attention::new().mask(Mask::causal()));
    let views = views();
    for first in 0..views.len() {
        let view = |input: usize| views[(first + input) % views.len()];
        let results =
            case.run_with(target, |_, [q, k, v]| attention.forward_with_lse(view(0)(q), view(1)(k), view(2)(v)));
        case.assert_meets(&results, &Meaning::causal());
    }
}

fn keys_broadcast_over_the_batch(target: &Target) {
    let shared = Case::cross([1, 3, 70, 64], [1, 90, 64], target.dtype());
    let results = shared.run_with(target, |_, [q, k, v]| {
        let [k, v] = [k, v].map(|tensor| tensor.expand([3, 1, 90, 64]));
        let (out, lse) = target.forced(Attention::new()).forward_with_lse(q.swap_dims(0, 1), k, v);
        (out.swap_dims(0, 1), lse.swap_dims(0, 1))
    });
    shared.assert_meets(&results, &Meaning::full());
}

fn incoming_gradient_in_any_strides(target: &Target) {
    let case = Case::cross([2, 4, 32, 64], [1, 32, 64], DType::F16);
    let device = target.plain_device();
    let one_value = Array::full(&[1; 4], 0.75).tensor::<4>(&device, case.dtype).expand([2, 4, 32, 64]);
    let strided = views().map(|view| view(case.out_gradient.tensor(&device, case.dtype)));
    for incoming in strided.into_iter().chain([one_value]) {
        let case = Case { out_gradient: Array::of(incoming.clone()), ..case.clone() };
        let leaves = [&case.q, &case.k, &case.v].map(|array| array.tensor(&target.device, case.dtype).require_grad());
        let [q, k, v] = leaves.clone();
        let (out, lse) = target.forced(Attention::new()).forward_with_lse(q, k, v);
        let gradients = seeded(out.clone(), incoming).backward();
        let gradients = leaves.map(|leaf| Array::of(leaf.grad(&gradients).unwrap()));
        let results = Results::new(Array::of(out), Array::of(lse), gradients);
        case.assert_meets(&results, &Meaning::full());
    }
}

fn strided_documents(target: &Target) {
    verify_documents(target, Target::forced);
}

fn strided_documents_on_a_small_card(target: &Target) {
    verify_documents(target, Target::on_small_card);
}

/// What a model does: `[B, S, H, D]` in memory, and documents of 64-bit ids packed into each row.
fn verify_documents(target: &Target, planned: fn(&Target, Attention) -> Attention) {
    let [batch, heads, length, size] = target.size([3, 2, 200, 128], [32, 16, 1024, 128]);
    let device = target.plain_device();
    // The ids differ only in their high bits.
    let id = |batch: usize, token: usize| ((token * token / (length * 50) + token / (97 + 13 * batch)) as i64) << 32;
    let ids: Vec<i64> = (0..batch * length).map(|flat| id(flat / length, flat % length)).collect();
    let ids = Tensor::<2, Int>::from_data(TensorData::new(ids, [batch, length]), (&device, DType::I64));
    let random = |shape: [usize; 4]| Tensor::<4>::random(shape, Distribution::Normal(0.0, 1.0), (&device, DType::BF16));
    let stored = [(); 3].map(|()| random([batch, length, heads, size]).autodiff().require_grad());
    let incoming = random([batch, heads, length, size]);
    let attention = planned(target, Attention::new().mask(Mask::causal() & Mask::documents(ids)));

    let ((out, lse, gradients, _flat), kernels) = launched(target, || {
        let [q, k, v] = stored.clone().map(|tensor| tensor.swap_dims(1, 2));
        let (out, lse) = attention.forward_with_lse(q, k, v);
        let gradients = seeded(out.clone(), incoming.clone()).backward();
        let gradients = stored.clone().map(|leaf| leaf.grad(&gradients).unwrap());
        let merged_heads = gradients.iter().cloned().chain([out.clone().inner().swap_dims(1, 2)]);
        let flat: Vec<_> = merged_heads.map(|tensor| tensor.reshape([batch * length, heads * size])).collect();
        (out, lse, gradients, flat)
    });
    // The scalar that backward starts from takes Burn a kernel or two.
    let is_copy = |name: &str| ["copy", "contiguous"].iter().any(|word| name.to_lowercase().contains(word));
    assert!(!kernels.iter().any(|name| is_copy(name)), "{kernels:?}");
    assert!(kernels.iter().filter(|name| !name.starts_with("attention_")).count() <= 2, "{kernels:?}");

    for (entry, head) in [(0, 0), (batch / 2, heads - 1), (batch - 1, heads / 2)] {
        let sample = |tensor: Tensor<4>| Array::of(tensor.slice(s![entry, head]));
        let [q, k, v] = stored.clone().map(|tensor| sample(tensor.swap_dims(1, 2)));
        let case = Case { q, k, v, out_gradient: sample(incoming.clone()), ..Case::new([0; 4], DType::BF16) };
        let gradients = gradients.clone().map(|tensor| sample(tensor.swap_dims(1, 2)));
        let lse = Array::of(lse.clone().slice(s![entry, head]));
        let results = Results::new(sample(out.clone()), lse, gradients);
        let meaning = Meaning::keeping(|at| at.distance >= 0 && id(entry, at.q as usize) == id(entry, at.kv as usize));
        case.assert_meets(&results, &meaning);
    }
}
