//! k and v with a batch of 1, against a larger batch of q.

use crate::{
    harness::{Array, Case, Meaning, Results, Target, relative_error},
    masks::ints,
};
use burn::tensor::Tensor;
use burn_flash_attention::{Attention, Mask};

tests! {
    All: gradients_are_summed, nothing_to_attend;
}

/// The oracle sees the batch entries as heads of one group, whose gradients it sums too.
fn gradients_are_summed(target: &Target) {
    let grouped = Case::cross([1, 6, 70, 16], [1, 140, 16], target.dtype());
    let reshaped = |array: &Array, leading: [usize; 2]| Array {
        shape: leading.into_iter().chain(array.shape[2..].iter().copied()).collect(),
        ..array.clone()
    };
    let [q, out_gradient] = [&grouped.q, &grouped.out_gradient].map(|array| reshaped(array, [3, 2]));
    let (case, lengths) = (Case { q, out_gradient, ..grouped.clone() }, [140, 90, 0]);
    let attention = Attention::new().mask(Mask::causal() & Mask::key_lengths(ints(&lengths, [3], &target.device)));

    let results = case.run(target, &attention);
    let [out, lse, q] = [&results.out, &results.lse, &results.q].map(|array| reshaped(array, [1, 6]));
    let meaning = Meaning::keeping(|at| at.distance >= 0 && at.kv < lengths[at.head as usize / 2]);
    grouped.assert_meets(&Results { out, lse, q, ..results.clone() }, &meaning);

    let [q, k, v] = [&case.q, &case.k, &case.v].map(|array| array.tensor::<4>(&target.device, case.dtype));
    assert!(attention.plan(&q, &k, &v).is_ok());
    let merged = target.forced(attention.clone()).forward_with_lse(q.clone(), k.clone(), v.clone());
    let incoming = case.out_gradient.tensor(&target.device, case.dtype);
    let [q, k, v] = target.forced(attention).backward_shard(q, k, v, merged, incoming).unwrap().map(Array::of);
    assert_eq!(k.shape, case.k.shape);
    for (got, expected) in [(q, results.q), (k, results.k), (v, results.v)] {
        assert!(relative_error(&got, &expected) < 2e-3);
    }
}

fn nothing_to_attend(target: &Target) {
    let empty = |batch, rows| Tensor::<4>::zeros([batch, 2, rows, 16], (&target.plain_device(), target.dtype()));
    for [batch, queries, keys] in [[3, 5, 0], [3, 0, 5], [0, 5, 5]] {
        let out = target.forced(Attention::new()).forward(empty(batch, queries), empty(1, keys), empty(1, keys));
        assert_eq!(Array::of(out), Array::full(&[batch, 2, queries, 16], 0.0));
    }
}
