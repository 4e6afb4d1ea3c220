//! Tile tables: when they are built, what they cost, and that they are never stale.

use crate::{
    harness::{Array, Case, Meaning, Target, assert_equal, distinct_kernels, launched},
    masks::{bools, ints},
};
use burn::tensor::{DType, Tensor, capture, s};
use burn_flash_attention::{Attention, Mask, Score, lookup, overwrite, param};

tests! {
    Engines: mask_reused_at_another_length, built_once_for_all_layers, bands_need_no_table, hidden_tiles_are_not_read,
        mask_of_the_keys_needs_no_cells, mask_of_the_keys_over_many_steps, mask_inside_a_graph, new_values_compile_nothing, table_of_a_long_sequence;
    TensorCores: short_sequences_need_no_table, short_call_in_a_graph_outdates_tables, costly_mask_is_kept_as_bits;
    Gpu: more_partial_cells_than_the_pool_holds, one_mask_queues_tiles_for_all_shapes_and_threads;
}

const CLASSIFY: &str = "attention_classify_cells";
const LIST: &str = "attention_list_tiles";

fn mask_reused_at_another_length(target: &Target) {
    let attention = Attention::new().mask(Mask::keep(|at| at.distance.ge(0) & (at.kv / 70).ne(at.batch)));
    let meaning = Meaning::keeping(|at| at.distance >= 0 && at.kv / 70 != at.batch);
    for (batch, queries, keys) in [(1, 260, 260), (1, 100, 100), (1, 100, 260), (3, 100, 260), (1, 260, 260)] {
        Case::cross([batch, 1, queries, 64], [1, keys, 64], DType::F16).verify(target, &attention, &meaning);
    }
}

/// The gradient of `x` through three layers.
fn three_layers(target: &Target, attention: &Attention) -> Tensor<4> {
    let x = Array::random(&[2, 1, 260, 64], 1).tensor::<4>(&target.device, DType::F16).require_grad();
    let layer = |x: Tensor<4>, _| target.forced(attention.clone()).forward(x.clone(), x.clone(), x);
    x.grad(&(0..3).fold(x.clone(), layer).backward()).unwrap()
}

fn built_once_for_all_layers(target: &Target) {
    let ids: Vec<i32> = (0..520).map(|token| token / 40).collect();
    let attention = Attention::new().mask(Mask::documents(ints(&ids, [2, 260], &target.device)));
    let count = |kernels: &[&str], name| kernels.iter().filter(|&&kernel| kernel == name).count();
    let (_, first) = launched(target, || three_layers(target, &attention));
    assert_eq!([count(&first, CLASSIFY), count(&first, LIST)], [1, 2]);
    let (_, second) = launched(target, || three_layers(target, &attention));
    assert_eq!([count(&second, CLASSIFY), count(&second, LIST)], [0, 0]);
}

/// With more tiles than multiprocessors, a counter that a call did not return to zero would make the next skip some.
fn one_mask_queues_tiles_for_all_shapes_and_threads(target: &Target) {
    let causal = || target.forced(Attention::new().mask(Mask::causal()));
    let (shared, device) = (causal(), target.plain_device());
    let inputs = [[3, 50, 400, 64], [1, 133, 30, 64], [7, 40, 200, 64]]
        .map(|shape| Array::random(&shape, 1).tensor::<4>(&device, DType::F16));
    let attend = |attention: &Attention, x: &Tensor<4>| attention.forward(x.clone(), x.clone(), x.clone());
    let expected = inputs.each_ref().map(|x| attend(&causal(), x).into_data());
    let rounds = || {
        let outs: Vec<_> = inputs.iter().cycle().take(12).map(|x| attend(&shared, x)).collect();
        assert!(outs.into_iter().zip(expected.iter().cycle()).all(|(out, expected)| out.into_data() == *expected));
    };
    std::thread::scope(|scope| (0..18).for_each(|_| drop(scope.spawn(rounds))));
    rounds();
    let (_out, kernels) = launched(target, || attend(&shared, &inputs[0]));
    assert!(matches!(kernels[..], [only] if only.ends_with("_forward")), "{kernels:?}");
}

fn bands_need_no_table(target: &Target) {
    let mask = Mask::causal() & Mask::window(70, 3) & Mask::key_lengths(ints(&[100, 150], [2], &target.device));
    let (_, kernels) = launched(target, || three_layers(target, &Attention::new().mask(mask)));
    assert!(kernels.iter().any(|name| name.ends_with("_forward")) && !kernels.contains(&LIST), "{kernels:?}");
}

/// A tile that was visited and masked would turn its NaN values into NaN results.
fn hidden_tiles_are_not_read(target: &Target) {
    let by_pair = Mask::keep(|at| (at.kv / 256).ne(1) & at.kv.ne(at.q));
    // So few queries split their keys under a mask of the keys alone, and splits have no lists up to 1,024 keys.
    let by_key = Mask::keep(|at| (at.kv / 256).ne(1));
    for (mask, keys, keeps_diagonal) in [(by_pair, 640, false), (by_key, 1100, true)] {
        let mut case = Case::cross([1, 1, 70, 64], [1, keys, 64], DType::F16);
        case.v.part_mut(&[0, 0])[256 * 64..512 * 64].fill(f64::NAN);
        let meaning = Meaning::keeping(|at| at.kv / 256 != 1 && (keeps_diagonal || at.kv != at.q));
        case.verify(target, &Attention::new().mask(mask), &meaning);
    }
}

/// Padding on the right, on the left, nowhere and everywhere, with a hole in one head.
fn mask_of_the_keys_needs_no_cells(target: &Target) {
    let is_hidden = |batch: usize, head: usize, key: usize| {
        [key >= 131, key < 256, false, true][batch] || (head == 1 && key == 320)
    };
    for (queries, keys, is_causal) in [(70, 391, false), (330, 391, true)] {
        let hidden: Vec<_> = (0..8 * keys).map(|i| is_hidden(i / keys / 2, i / keys % 2, i % keys)).collect();
        let padding = Mask::hide(bools(&hidden, [4, 2, 1, keys], &target.device));
        let attention = Attention::new().mask(if is_causal { padding & Mask::causal() } else { padding });
        let case = Case::cross([4, 2, queries, 16], [1, keys, 16], DType::F16);
        let (results, kernels) = launched(target, || case.run(target, &attention));
        assert!(kernels.contains(&LIST) && !kernels.contains(&CLASSIFY), "{kernels:?}");
        let meaning = Meaning::keeping(|at| {
            !is_hidden(at.batch as usize, at.head as usize, at.kv as usize) && (at.distance >= 0 || !is_causal)
        });
        case.assert_meets(&results, &meaning);
    }
}

/// A cube lists 64 steps at a time. Lone keys must be found, and no tile read that has none, as its values are NaN.
fn mask_of_the_keys_over_many_steps(target: &Target) {
    let (keys, limit) = (17_000, 16_900);
    let is_kept = |key: usize| key % 1279 == 7 || (8100..8500).contains(&key) || key >= 16_890;
    let mut case = Case::cross([1, 2, 70, 16], [1, keys, 16], DType::F16);
    for (tile, values) in case.v.values.chunks_mut(256 * 16).enumerate() {
        if !(256 * tile..limit.min(256 * (tile + 1))).any(is_kept) {
            values.fill(f64::NAN);
        }
    }
    // With one row for all heads, so few tiles would be split and not listed.
    let hidden: Vec<_> = (0..2 * keys).map(|key| !is_kept(key % keys)).collect();
    let mask = Mask::hide(bools(&hidden, [1, 2, 1, keys], &target.device))
        & Mask::key_lengths(ints(&[limit as i32], [1], &target.device));
    let meaning = Meaning::keeping(|at| is_kept(at.kv as usize) && at.kv < limit as i32);
    case.verify(target, &Attention::new().mask(mask), &meaning);
}

fn mask_inside_a_graph(target: &Target) {
    let device = target.plain_device();
    let x = Array::random(&[1, 2, 400, 64], 1).tensor::<4>(&device, DType::F16);
    let documents = |length: i32| (0..400).map(|token| token / length).collect::<Vec<_>>();
    let attend =
        |mask: &Mask| target.forced(Attention::new().mask(mask.clone())).forward(x.clone(), x.clone(), x.clone());
    let ids = ints(&documents(64), [1, 400], &device);
    let mask = Mask::documents(ids.clone());
    Array::of(attend(&mask));
    let mut graph = capture(&device, || attend(&mask));
    assert_eq!(graph.is_hardware(), target.records_graphs());
    for length in [300, 20] {
        overwrite(&ids, ints(&documents(length), [1, 400], &device)).unwrap();
        // SAFETY: the tensors that the graph reads are alive, and nothing else uses the device.
        let replayed = Array::of(unsafe { graph.replay() }.clone());
        assert_equal(&replayed, &Array::of(attend(&Mask::documents(ints(&documents(length), [1, 400], &device)))));
        assert_equal(&Array::of(attend(&mask)), &replayed);
    }
}

fn new_values_compile_nothing(target: &Target) {
    let call = |length: usize| {
        let x = Array::full(&[1 + length % 2, 1, length, 8], 0.5).tensor::<4>(&target.device, DType::F16);
        let mask = Mask::last_keys(length / 3) & Mask::keep(|at| at.kv.ne(param(length / 2)));
        let attention = Attention::new().mask(mask).score(Score::softcap(length as f64)).scale(1.0 / length as f64);
        let (q, incoming) = (x.clone().require_grad(), x.clone().inner());
        let out = target.forced(attention).forward(q.clone(), x.clone(), x);
        q.grad(&crate::backward_from::seeded(out, incoming).backward())
    };
    // These lengths are of one class.
    let one = distinct_kernels(target, || call(260));
    let all = distinct_kernels(target, || (260..=380).map(call).collect::<Vec<_>>());
    assert!(one > 0 && all == one, "{one} kernels for one length, and {all} for all");
}

fn table_of_a_long_sequence(target: &Target) {
    let (length, window) = (131_072, target.size(64, 1024));
    let device = target.plain_device();
    let q = Array::full(&[1, 1, length, 8], 0.0).tensor::<4>(&device, DType::F16);
    let v = Array::from_fn([1, 1, length, 8], |[_, _, row, _]| (row % 4) as f64).tensor::<4>(&device, DType::F16);
    let attention = target.forced(Attention::new().mask(Mask::keep(|at| at.distance.ge(0) & at.distance.lt(window))));
    let in_use = || {
        device.sync().unwrap();
        device.memory_pool_usage().expect("CubeCL has a memory pool").bytes_in_use
    };
    let before = in_use();
    let out = attention.forward(q.clone(), q.clone(), v.clone());
    let grown = in_use() - before;
    assert!(grown < 48 << 20, "the output and the tables take {grown} bytes");
    assert!(Array::of(out.slice(s![.., .., window..])).values.iter().all(|&value| value == 1.5));
}

fn short_sequences_need_no_table(target: &Target) {
    let attention = Attention::new().mask(Mask::keep(|at| (at.q / 40).eq(at.kv / 40)));
    let case = Case::new([2, 2, 150, 64], DType::F16);
    let (results, kernels) = launched(target, || case.run(target, &attention));
    assert!(!kernels.contains(&LIST), "{kernels:?}");
    case.assert_meets(&results, &Meaning::keeping(|at| at.q / 40 == at.kv / 40));
}

/// The graph's user may now rewrite the ids by any means.
fn short_call_in_a_graph_outdates_tables(target: &Target) {
    let device = target.plain_device();
    let ids = lookup(ints(&(0..300).map(|token| token / 40).collect::<Vec<_>>(), [300], &device));
    let attention = target.forced(Attention::new().mask(Mask::keep(|at| ids.at(at.q).eq(ids.at(at.kv)))));
    let [short, long] = [30, 300].map(|len| Array::random(&[1, 1, len, 16], 1).tensor::<4>(&device, DType::F16));
    let attend = |x: &Tensor<4>| attention.forward(x.clone(), x.clone(), x.clone());
    let _graph = capture(&device, || attend(&short));
    (0..2).for_each(|_| assert!(launched(target, || attend(&long)).1.contains(&CLASSIFY)));
}

/// Leaves every cell partial, and takes too many operations to evaluate for each head and pass.
fn scattered() -> Attention {
    Attention::new().mask(Mask::keep(|at| ((at.q * 31 + at.kv * 17 + at.q * at.kv + at.batch) % 7).lt(3)))
}

fn is_scattered(q: i32, kv: i32, batch: i32) -> bool {
    (q * 31 + kv * 17 + q * kv + batch) % 7 < 3
}

fn costly_mask_is_kept_as_bits(target: &Target) {
    for (queries, keys, size) in [(150, 150, 64), (131, 333, 128), (270, 70, 256)] {
        let case = Case::cross([2, 2, queries, size], [1, keys, size], target.dtype());
        let (results, kernels) = launched(target, || case.run(target, &scattered()));
        assert!(kernels.contains(&CLASSIFY), "{kernels:?}");
        case.assert_meets(&results, &Meaning::keeping(|at| is_scattered(at.q, at.kv, at.batch)));
    }
}

/// The pool takes 32 MiB, at two bits for a score. The cells that find it full are evaluated.
fn more_partial_cells_than_the_pool_holds(target: &Target) {
    let (length, device) = (12_000, target.plain_device());
    let q = Array::full(&[1, 1, length, 8], 0.0).tensor::<4>(&device, DType::F16);
    let (_out, lse) = target.forced(scattered()).forward_with_lse(q.clone(), q.clone(), q);
    let visible = |q: i32| (0..length as i32).filter(|&kv| is_scattered(q, kv, 0)).count() as f64;
    let counted: Vec<f64> = Array::of(lse).values.iter().map(|lse| lse.exp().round()).collect();
    assert!(counted.into_iter().eq((0..length as i32).map(visible)));
}
