//! The backward pass of a few queries, which takes the heads of a group for one.

use crate::{
    backward_from::seeded,
    harness::{Array, Case, Learned, Meaning, Results, Target, relative_error, vector},
    shapes::{meaning_of_rules, plan_of, with_rules},
};
use burn::tensor::{DType, Tensor};
use burn_flash_attention::{Attention, Mask};

tests! {
    TensorCores: under_each_band, under_rules, with_a_bias_and_key_lengths, heads_side_by_side, dropout_keeps_its_pattern;
}

#[track_caller]
fn assert_folds(target: &Target, case: &Case) {
    let plan = plan_of(target, case, &target.forced(Attention::new()));
    assert!(plan.contains("with a group's heads as one"), "{plan}");
}

fn under_each_band(target: &Target) {
    let shapes = [([5, 12, 1, 64], [2, 100]), ([4, 14, 7, 36], [2, 640]), ([2, 16, 19, 32], [1, 4100])];
    for ((q, [key_heads, keys]), &dtype) in shapes.into_iter().zip(target.dtypes().iter().cycle()) {
        let case = Case::cross(q, [key_heads, keys, q[3]], dtype).with_lse_gradient();
        assert_folds(target, &case);
        case.verify(target, &Attention::new().mask(Mask::causal()), &Meaning::causal());
        let window = Meaning::keeping(|at| (0..70).contains(&at.distance));
        case.verify(target, &Attention::new().mask(Mask::last_keys(70)), &window);
        case.verify(target, &Attention::new().mask(Mask::causal_top_left()), &Meaning::keeping(|at| at.kv <= at.q));
    }
}

fn under_rules(target: &Target) {
    for queries in [1, 6] {
        let case = Case::cross([4, 8, queries, 32], [2, 1100, 32], target.dtype());
        let case = case.learning_random(&[8]).learning_random(&[8, 50]);
        assert_folds(target, &case);
        case.verify_learned(target, with_rules, &meaning_of_rules());
    }
}

/// The larger batch has a kernel for the gradient of the bias, which reads the heads apart.
fn with_a_bias_and_key_lengths(target: &Target) {
    for (batch, keys) in [(8, 520), (32, 100)] {
        let case = Case::cross([batch, 8, 3, 32], [2, keys, 32], target.dtype()).learning_random(&[1, 8, 3, keys]);
        assert_folds(target, &case);
        let length = |entry: i32| keys as i32 - entry * 37 % 90;
        let lengths = vector((0..batch as i32).map(|entry| length(entry).into()), DType::I32, &target.device);
        let meaning = Meaning::keeping(|at| at.kv < length(at.batch))
            .scoring(|score, at, read| score + read.at(0, &[0, at.head, at.q, at.kv]));
        let build = |learned: &Learned<'_>| Attention::new().mask(Mask::key_lengths(lengths)).bias(learned.get::<4>(0));
        case.verify_learned(target, build, &meaning);
    }
}

/// As a projection leaves them, so q, O and dO are copied.
fn heads_side_by_side(target: &Target) {
    let case = Case::cross([4, 8, 5, 44], [2, 1100, 44], target.dtype());
    assert_folds(target, &case);
    let stored = |array: &Array| {
        let [batch, heads, length, size] = array.dims();
        let swapped =
            Array::from_fn([batch, length, heads, size], |[b, token, head, i]| array.part(&[b, head, token])[i]);
        swapped.tensor::<4>(&target.device, case.dtype)
    };
    let leaves = [&case.q, &case.k, &case.v].map(|array| stored(array).require_grad());
    let [q, k, v] = leaves.clone().map(|leaf| leaf.swap_dims(1, 2));
    let (out, lse) = target.forced(Attention::new().mask(Mask::causal())).forward_with_lse(q, k, v);
    let gradients = seeded(out.clone(), stored(&case.out_gradient).inner().swap_dims(1, 2)).backward();
    let gradients = leaves.map(|leaf| Array::of(leaf.grad(&gradients).unwrap().swap_dims(1, 2)));
    case.assert_meets(&Results::new(Array::of(out), Array::of(lse), gradients), &Meaning::causal());
}

/// With an identity for v, the output is the weights that were left, and the gradient of v must be made of the same.
fn dropout_keeps_its_pattern(target: &Target) {
    let case = Case::cross([64, 8, 2, 16], [2, 16, 16], target.dtype());
    let v = Array::from_fn(case.v.dims(), |[.., key, channel]| f64::from(key == channel));
    let case = Case { v, ..case };
    assert_folds(target, &case);
    let results = case.run(target, &Attention::new().dropout(0.5));
    assert!(results.out.values.contains(&0.0));
    let by_group = |array: &Array| -> Tensor<4> {
        array.tensor::<4>(&Target::reference().plain_device(), DType::F32).reshape([64, 2, 8, 16])
    };
    let expected = Array::of(by_group(&results.out).swap_dims(2, 3).matmul(by_group(&case.out_gradient)));
    let error = relative_error(&results.v, &expected);
    assert!(error < 2e-3, "{error}");
}
