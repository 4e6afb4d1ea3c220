//! Calls on blocks of a longer sequence's scores: `position_offsets` and `backward_shard`.

use crate::{
    harness::{Array, At, Case, Learned, Meaning, Pack, Results, Target, distinct_kernels, launched},
    masks::{bools, ints},
};
use burn::tensor::{DType, Tensor};
use burn_flash_attention::{Attention, Mask, Score, lookup, merge};
use std::ops::Range;

tests! {
    All: bands, rules_see_the_whole_sequence, tensors_of_the_whole_sequence, backward_without_a_graph,
        backward_under_an_additive_mask, backward_under_checkpointing, backward_of_nothing, calls_that_are_refused;
    Engines: offsets_keep_the_loop_bounds, shard_of_one_key_has_a_gradient;
}

const LENGTH: usize = 200;
/// No block is square, and two have equal sizes at other offsets.
const QUERIES: [Range<usize>; 2] = [0..100, 100..LENGTH];
const KEYS: [Range<usize>; 3] = [0..35, 35..70, 70..LENGTH];

fn rows(whole: &Tensor<4>, rows: &Range<usize>) -> Tensor<4> {
    whole.clone().narrow(2, rows.start, rows.len())
}

/// A row of blocks, whose results are merged in f32.
fn row_of_blocks(attention: &Attention, [q, k, v]: &[Tensor<4>; 3], queries: &Range<usize>) -> (Tensor<4>, Tensor<3>) {
    let (out, lse) = merge(KEYS.iter().map(|keys| {
        let block = attention.clone().position_offsets(queries.start, keys.start);
        let (out, lse) = block.forward_with_lse(rows(q, queries), rows(k, keys), rows(v, keys));
        (out.cast(DType::F32), lse)
    }));
    (out.cast(q.dtype()), lse)
}

#[track_caller]
fn verify(target: &Target, case: &Case, build: impl FnOnce(&Learned<'_>) -> Attention, meaning: &Meaning<'_>) {
    let results = case.run_with(target, |learned, inputs| {
        let attention = target.forced(build(learned));
        let (outs, lses) = QUERIES.iter().map(|queries| row_of_blocks(&attention, &inputs, queries)).unzip();
        (Tensor::cat(outs, 2), Tensor::cat(lses, 2))
    });
    case.assert_meets(&results, meaning);
}

fn case(target: &Target) -> Case {
    Case::cross([2, 2, LENGTH, 16], [1, LENGTH, 16], target.dtype())
}

type Keep = fn(At) -> bool;

fn bands(target: &Target) {
    let masks: [(Mask, Keep); 4] = [
        (Mask::causal(), |at| at.kv <= at.q),
        (Mask::causal_top_left(), |at| at.kv <= at.q),
        (Mask::window(40, 9), |at| (-9..=40).contains(&(at.q - at.kv))),
        (!Mask::causal_top_left() | Mask::last_keys(3), |at| at.q - at.kv < 3),
    ];
    for (mask, keep) in masks {
        verify(target, &case(target), |_| Attention::new().mask(mask), &Meaning::keeping(keep));
    }
}

/// One mask serves blocks of equal sizes, whose tile tables differ.
fn rules_see_the_whole_sequence(target: &Target) {
    let build = |learned: &Learned<'_>| {
        let mask = Mask::keep(|at| (at.kv / 35).ne(at.position / 100) & at.q_token.eq(at.q) & at.kv_token.eq(at.kv));
        let rule = Score::from_fn(|score, at| score * (at.q + 2 * at.kv).float() / 300.0);
        Attention::new().mask(mask).score(rule).score(Score::alibi(learned.get(0)))
    };
    let meaning = Meaning::keeping(|at| at.kv / 35 != at.q / 100).scoring(|score, at, read| {
        let slope = read.at(0, &[at.head]);
        read.step(score * f64::from(at.q + 2 * at.kv) / 300.0) - read.step(slope * f64::from(at.distance.abs()))
    });
    verify(target, &case(target).learning(Array::from_fn([2], |[head]| [0.125, 0.01][head])), build, &meaning);
}

fn tensors_of_the_whole_sequence(target: &Target) {
    let (ids, lengths): (Vec<i32>, _) = ((0..LENGTH as i32).map(|token| token / 110).collect(), [190, 50]);
    let is_hidden: Vec<bool> = (0..LENGTH).map(|key| key % 7 == 0).collect();
    let build = |learned: &Learned<'_>| {
        let mask = Mask::documents(ints(&ids, [1, LENGTH], learned.device))
            & Mask::key_lengths(ints(&lengths, [2], learned.device))
            & Mask::hide(bools(&is_hidden, [1, 1, 1, LENGTH], learned.device));
        Attention::new().mask(mask).bias(learned.get(0))
    };
    let meaning =
        Meaning::keeping(|at| at.q / 110 == at.kv / 110 && at.kv < lengths[at.batch as usize] && at.kv % 7 != 0)
            .scoring(|score, at, read| score + read.at(0, &[0, 0, at.q, at.kv]));
    verify(target, &case(target).learning_random(&[1, 1, LENGTH, LENGTH]), build, &meaning);
}

/// Values that the band hides whole are NaN, so a kernel that visited them would give NaN.
fn offsets_keep_the_loop_bounds(target: &Target) {
    let (device, dtype) = (target.plain_device(), target.dtype());
    let x = Array::random(&[1, 1, 256, 16], 1).tensor::<4>(&device, dtype);
    let k = Array::random(&[1, 1, 1024, 16], 2).tensor::<4>(&device, dtype);
    let v = Array::from_fn([1, 1, 1024, 16], |[_, _, key, _]| if (256..768).contains(&key) { 1.0 } else { f64::NAN });
    let (v, slopes) = (v.tensor::<4>(&device, dtype), Tensor::<1>::from_data([0.5], &device));
    let attention = target.forced(Attention::new().mask(Mask::last_keys(100)).score(Score::alibi(slopes)));
    let attend = |first_key: usize| {
        attention.clone().position_offsets(first_key + 512, first_key).forward(x.clone(), k.clone(), v.clone())
    };
    let (out, kernels) = launched(target, || attend(5000));
    assert!(matches!(kernels[..], [only] | [only, "attention_combine"] if only.ends_with("_forward")), "{kernels:?}");
    assert!(Array::of(out).values.iter().all(|value| (value - 1.0).abs() < 1e-2));
    assert_eq!(distinct_kernels(target, || [0, 1, 77, 1 << 20].map(attend)), kernels.len());
}

/// Unlike the only key of a whole sequence.
fn shard_of_one_key_has_a_gradient(target: &Target) {
    let (case, device) = (Case::cross([1, 2, 70, 16], [2, 2, 16], target.dtype()), target.plain_device());
    let [q, k, v, incoming] =
        [&case.q, &case.k, &case.v, &case.out_gradient].map(|x| x.tensor::<4>(&device, case.dtype));
    let attention = target.forced(Attention::new());
    let merged = attention.forward_with_lse(q.clone(), k.clone(), v.clone());
    let parts = [0..1, 1..2].map(|keys| {
        let (k, v) = (rows(&k, &keys), rows(&v, &keys));
        let [_, dk, _] = attention.backward_shard(q.clone(), k, v, merged.clone(), incoming.clone()).unwrap();
        dk
    });
    let results = Results { k: Array::of(Tensor::cat(parts.into(), 2)), ..case.run(target, &Attention::new()) };
    case.assert_meets(&results, &Meaning::full());
}

/// Some rows have no key at all. The merged output has the other memory order than the kernels would give it.
fn backward_without_a_graph(target: &Target) {
    let lengths = [LENGTH as i32, 0];
    let mask = || Mask::causal() & Mask::key_lengths(ints(&lengths, [2], &target.plain_device()));
    let keep = |at: At| at.distance >= 0 && at.kv < lengths[at.batch as usize];
    let plain = (Attention::new().mask(mask()).scale(-0.3), Meaning::keeping(keep));
    let capped = (
        Attention::new().mask(mask()).scale(-0.3).score(Score::softcap(3.0)).deterministic(true),
        Meaning::keeping(keep).scoring(|score, _, _| 3.0 * (score / 3.0).tanh()),
    );
    for (dtype, (attention, meaning)) in target.dtypes().iter().copied().zip([plain, capped]) {
        let case = Case::cross([2, 2, LENGTH, 16], [1, LENGTH, 24], dtype).scale(-0.3);
        let (attention, device) = (target.forced(attention), target.plain_device());
        let inputs = [&case.q, &case.k, &case.v].map(|array| array.tensor::<4>(&device, dtype));
        let [q, k, v] = &inputs;
        let (out, lse) = row_of_blocks(&attention, &inputs, &(0..LENGTH));
        let strided = Array::of(out.clone().swap_dims(2, 3)).tensor::<4>(&device, dtype).swap_dims(2, 3);
        let incoming = case.out_gradient.tensor::<4>(&device, dtype);
        let parts = KEYS.each_ref().map(|keys| {
            let (block, merged) = (attention.clone().position_offsets(0, keys.start), (strided.clone(), lse.clone()));
            block.backward_shard(q.clone(), rows(k, keys), rows(v, keys), merged, incoming.clone()).unwrap()
        });
        assert!(parts.iter().flatten().all(|gradient| gradient.dtype() == dtype && !gradient.is_autodiff()));
        let [dq, dk, dv] = [0, 1, 2].map(|input| parts.iter().map(move |part| part[input].clone().cast(DType::F32)));
        let gradients = [dq.reduce(Tensor::add).unwrap(), Tensor::cat(dk.collect(), 2), Tensor::cat(dv.collect(), 2)];
        case.assert_meets(&Results::new(Array::of(out), Array::of(lse), gradients.map(Array::of)), &meaning);
    }
}

/// The bias hides every key from the padded queries, whose outputs have no gradient.
fn backward_under_an_additive_mask(target: &Target) {
    let device = target.plain_device();
    let mut case = Case::new([1, 1, 70, 16], target.dtype());
    (60..70).for_each(|query| case.out_gradient.part_mut(&[0, 0, query]).fill(0.0));
    for hidden in [-1e10, f32::MIN.into()] {
        let bias = Array::from_fn([1, 1, 70, 1], |[_, _, query, _]| if query < 60 { 0.0 } else { hidden });
        let attention = target.forced(Attention::new().bias(bias.tensor(&device, DType::F32)));
        let [q, k, v, incoming] =
            [&case.q, &case.k, &case.v, &case.out_gradient].map(|array| array.tensor(&device, case.dtype));
        let merged = attention.forward_with_lse(q.clone(), k.clone(), v.clone());
        let [q, k, v] = attention.backward_shard(q, k, v, merged, incoming).unwrap().map(Array::of);
        case.assert_meets(&Results { q, k, v, ..case.run(target, &Attention::new()) }, &Meaning::full());
    }
}

/// The rule's tensor is on a device that checkpoints, as it is in a model that is trained so.
fn backward_under_checkpointing(target: &Target) {
    let (case, device) = (Case::new([1, 1, 70, 16], target.dtype()), target.device.clone().gradient_checkpointing());
    let attention = |device| Attention::new().score(Score::alibi(Tensor::from_data([0.25], device)));
    let [q, k, v, incoming] =
        [&case.q, &case.k, &case.v, &case.out_gradient].map(|array| array.tensor(&device, case.dtype));
    let own = target.forced(attention(&device));
    let merged = own.forward_with_lse(q.clone(), k.clone(), v.clone());
    let [q, k, v] = own.backward_shard(q, k, v, merged, incoming).unwrap().map(Array::of);
    let meaning = Meaning::full().scoring(|score, at, _| score - 0.25 * f64::from(at.distance.abs()));
    case.assert_meets(&Results { q, k, v, ..case.run(target, &attention(&target.device)) }, &meaning);
}

fn backward_of_nothing(target: &Target) {
    let ones = |rows| Tensor::<4>::ones([1, 2, rows, 16], (&target.plain_device(), target.dtype()));
    for [queries, keys] in [[5, 0], [0, 5]] {
        let merged = (ones(queries), Tensor::zeros([1, 2, queries], &target.plain_device()));
        let attention = target.forced(Attention::new());
        let gradients = attention.backward_shard(ones(queries), ones(keys), ones(keys), merged, ones(queries)).unwrap();
        assert_eq!(gradients.map(Array::of), [queries, keys, keys].map(|rows| Array::full(&[1, 2, rows, 16], 0.0)));
    }
}

fn calls_that_are_refused(target: &Target) {
    let device = &target.device;
    let x = |rows| Tensor::<4>::empty([1, 2, rows, 16], (device, DType::F16));
    let shard = |attention: Attention| target.forced(attention).position_offsets(10, 20);
    let forward = |attention: Attention| attention.try_forward(x(5), x(5), x(5)).unwrap_err().to_string();
    let backward = |attention: Attention, [out, lse, incoming]: [usize; 3]| {
        let merged = (x(out), Tensor::empty([1, 2, lse], device));
        shard(attention).backward_shard(x(5), x(5), x(5), merged, x(incoming)).unwrap_err().to_string()
    };
    let pack = || Tensor::<3>::empty([5, 2, 16], (device, DType::F16));
    let packed = shard(Attention::new()).try_forward_packed(pack(), pack(), pack(), &Pack::of(&[5]).packing(device));
    let table = lookup(Tensor::<1>::empty([2], device).require_grad());
    let cases: [(String, &[&str]); 9] = [
        (packed.unwrap_err().to_string(), &["`position_offsets`", "pack"]),
        (forward(Attention::new().position_offsets(usize::MAX, 0)), &["offset of the queries"]),
        (forward(shard(Attention::new().bias(Tensor::empty([1, 1, 5, 5], device)))), &["`bias`", "15", "queries"]),
        (forward(shard(Attention::new().mask(Mask::documents(ints(&[0; 24], [1, 24], device))))), &["documents", "25"]),
        (backward(Attention::new().dropout(0.1), [5; 3]), &["no gradient for dropout"]),
        (backward(Attention::new().score(Score::from_fn(|s, at| s * table.at(at.head))), [5; 3]), &["a rule captures"]),
        (backward(Attention::new(), [4, 5, 5]), &["merged output", "[1, 2, 4, 16]", "[1, 2, 5, 16]"]),
        (backward(Attention::new(), [5, 4, 5]), &["log-sum-exp", "[1, 2, 4]"]),
        (backward(Attention::new(), [5, 5, 6]), &["gradient of the output", "[1, 2, 6, 16]"]),
    ];
    for (message, expected) in cases {
        assert!(expected.iter().all(|part| message.contains(part)), "`{message}` lacks one of {expected:?}");
    }
}
