//! The kernels for shapes that plain tiles would leave most of a GPU idle on. Each test shows that it got them.

use crate::harness::{Array, Case, Learned, Meaning, Pack, Stored, Target, as_batch, as_pack, launched, vector};
use burn::tensor::{DType, Tensor};
use burn_flash_attention::{Attention, Mask, Score, lookup};

tests! {
    TensorCores: few_queries_split_their_keys, split_keys_under_rules, few_keys_split_backward, keys_wider_than_values,
        bias_in_tiles, shared_bias_is_summed_over_the_batch, shared_bias_under_rules, expanded_bias_is_not_copied,
        keys_behind_a_window_get_zeros, bias_in_padded_rows_is_read_in_place, bias_in_split_tiles,
        padding_is_evaluated_by_lanes;
    Ampere: short_sequences_take_one_tile, one_tile_is_shared_by_more_warps, one_tile_under_rules,
        small_calls_take_the_decode_kernel;
    Hopper: passes_take_different_engines, paired_cubes_share_their_loads, few_queries_overlap_their_items;
}

fn causal() -> Attention {
    Attention::new().mask(Mask::causal())
}

pub fn plan_of(target: &Target, case: &Case, attention: &Attention) -> String {
    let [q, k, v] = [&case.q, &case.k, &case.v].map(|array| array.tensor::<4>(&target.device, case.dtype));
    attention.plan(&q, &k, &v).unwrap().to_string()
}

/// Gives the names of the kernels that ran.
#[track_caller]
fn verify(
    target: &Target,
    case: &Case,
    build: impl FnOnce(&Learned<'_>) -> Attention,
    meaning: &Meaning<'_>,
) -> Vec<&'static str> {
    let (results, kernels) = launched(target, || case.run_learned(target, build));
    case.assert_meets(&results, meaning);
    kernels
}

#[track_caller]
fn assert_splits_keys(kernels: &[&str]) {
    assert!(kernels.contains(&"attention_combine") || kernels.contains(&"attention_ampere_decode"), "{kernels:?}");
}

fn few_queries_split_their_keys(target: &Target) {
    for (queries, heads, size) in [(1, 8, 40), (9, 6, 128), (140, 2, 64)] {
        let case = Case::cross([1, heads, queries, size], [2, 4001, size], target.dtype()).with_lse_gradient();
        assert_splits_keys(&verify(target, &case, |_| causal(), &Meaning::causal()));
    }
}

/// Of a case that has learned sinks and a table.
pub fn with_rules(learned: &Learned<'_>) -> Attention {
    let table = lookup(learned.get::<2>(1));
    causal()
        .mask(Mask::keep(|at| ((at.kv / 300 + at.head + at.batch) % 3).ne(0)))
        .score(Score::from_fn(|score, at| score * 0.5 + table.at((at.head, at.distance))))
        .sinks(learned.get(0))
}

pub fn meaning_of_rules() -> Meaning<'static> {
    Meaning::keeping(|at| at.distance >= 0 && (at.kv / 300 + at.head + at.batch) % 3 != 0)
        .scoring(|score, at, read| score * 0.5 + read.at(1, &[at.head, at.distance]))
        .with_sinks(0)
}

/// The heads of a tile differ in what they see, and some splits see nothing.
fn split_keys_under_rules(target: &Target) {
    for queries in [2, 20] {
        let case = Case::cross([2, 4, queries, 32], [1, 3000, 32], target.dtype());
        let case = case.learning_random(&[4]).learning_random(&[4, 50]);
        assert_splits_keys(&verify(target, &case, with_rules, &meaning_of_rules()));
    }
}

/// Steps of each width meet scattered hidden keys, in both kernels that own queries. Such a mask lets keys be split.
fn padding_is_evaluated_by_lanes(target: &Target) {
    for (queries, keys, size) in
        [(5, 13, 32), (40, 90, 64), (2, 700, 64), (130, 203, 128), (121, 3001, 32), (70, 300, 320)]
    {
        let is_hidden = |batch: i32, key: i32| key * key % 7 == 2 || key >= keys as i32 - batch * keys as i32 / 3;
        let hidden = (0..2).flat_map(|batch| (0..keys as i32).map(move |key| i64::from(is_hidden(batch, key))));
        let hidden = vector(hidden, DType::I32, &target.device).reshape([2, 1, 1, keys]).equal_elem(1);
        let attention = Attention::new().mask(Mask::hide(hidden)).deterministic(true);
        let case = Case::cross([2, 2, queries, size], [1, keys, size], target.dtype());
        let kernels = verify(target, &case, |_| attention, &Meaning::keeping(|at| !is_hidden(at.batch, at.kv)));
        if keys > 3000 {
            assert_splits_keys(&kernels);
        }
    }
}

/// They have more rows than decoding has.
fn small_calls_take_the_decode_kernel(target: &Target) {
    let (target, decode) = (&target.unforced(), &"attention_ampere_decode");
    for ((queries, keys, size), &dtype) in
        [(171, 171, 64), (46, 550, 80), (35, 1500, 128)].into_iter().zip(target.dtypes())
    {
        let case = Case::cross([2, 2, queries, size], [1, keys, size], dtype).with_lse_gradient();
        let window = Meaning::keeping(|at| (0..100).contains(&at.distance));
        assert!(verify(target, &case, |_| Attention::new().mask(Mask::last_keys(100)), &window).contains(decode));
    }
    let case = Case::cross([1, 4, 50, 32], [2, 700, 32], target.dtype());
    let case = case.learning_random(&[4]).learning_random(&[4, 50]);
    assert!(verify(target, &case, with_rules, &meaning_of_rules()).contains(decode));

    let (pack, device) = (Pack::cross(&[70, 1, 0, 33], &[300, 129, 5, 33]), target.plain_device());
    let case = pack.case([4, 2], 64, DType::F16);
    let keys = Stored::paged(&case, &pack, 16).keys_of(&pack, case.dtype, &device);
    let q = as_pack(case.q.tensor(&device, case.dtype));
    let (outputs, kernels) = launched(target, || as_batch(causal().forward_cached_with_lse(q, &keys)));
    assert!(kernels.contains(decode), "{kernels:?}");
    case.assert_outputs_meet(target, outputs, &Meaning::causal().within(&pack));
}

/// Each cube takes several items, and holds the keys of two. Under the window, some have no step.
fn few_queries_overlap_their_items(target: &Target) {
    let case = Case::cross([1, 4, 70, 32], [4, 13_001, 32], target.dtype());
    let window = Meaning::keeping(|at| (0..11_000).contains(&at.distance));
    case.verify(target, &Attention::new().mask(Mask::last_keys(11_000)), &window);
}

/// By heads, by queries, and by both.
fn few_keys_split_backward(target: &Target) {
    for (heads, queries, keys) in [(16, 200, 200), (1, 3000, 77), (2, 1500, 130), (3, 4000, 3)] {
        let case = Case::cross([1, heads, queries, 64], [1, keys, 64], target.dtype());
        let kernels = verify(target, &case, |_| Attention::new(), &Meaning::full());
        let [q, k] = [&case.q, &case.k].map(|array| array.tensor(&target.device, case.dtype));
        let plan = target.forced(Attention::new()).plan(&q, &k, &k).unwrap().to_string();
        assert!(plan.split_once("backward").is_some_and(|(_, backward)| backward.contains("split")), "{plan}");
        // The launch that rounds dQ also adds the shares.
        let count = |name: &str| kernels.iter().filter(|kernel| kernel.ends_with(name)).count();
        assert_eq!(count("_postprocess") + count("_sum_splits"), 1, "{kernels:?}");

        let (results, kernels) = launched(target, || case.run(target, &Attention::new().deterministic(true)));
        assert!(kernels.contains(&"attention_sum_splits"), "{kernels:?}");
        case.assert_meets(&results, &Meaning::full());
        case.run(target, &Attention::new().deterministic(true)).assert_equal(&results);
    }
}

fn keys_wider_than_values(target: &Target) {
    let case = Case::cross([1, 2, 270, 192], [2, 300, 128], target.dtype());
    let plan = plan_of(target, &case, &target.forced(causal()));
    assert!(plan.contains("heads 192 and 128 wide"), "{plan}");
    case.verify(target, &causal(), &Meaning::causal());
}

/// Of either width, with rows that are whole octets and rows that are not, and shared in each way.
fn bias_in_tiles(target: &Target) {
    let biases = [
        ([2, 2, 150, 264], DType::F16),
        ([1, 2, 49, 49], DType::F32),
        ([1, 1, 131, 203], DType::F32),
        ([1, 2, 100, 72], DType::F16),
    ];
    for (shape @ [_, _, queries, keys], dtype) in biases {
        let case = Case::cross([2, 2, queries, 64], [2, keys, 64], DType::F16);
        let case = case.learning(Array::random(&shape, 9).rounded(dtype));
        let meaning =
            Meaning::causal().scoring(|score, at, read| score + read.at(0, &[at.batch, at.head, at.q, at.kv]));
        case.verify_learned(target, |learned| causal().bias(learned.get::<4>(0).cast(dtype)), &meaning);
    }
}

/// Its rows end within an octet, and NaN follows them.
fn bias_in_padded_rows_is_read_in_place(target: &Target) {
    for (queries, keys, dtype) in [(150, 203, DType::F16), (70, 49, DType::F16), (131, 141, DType::F32)] {
        let case = Case::cross([2, 2, queries, 64], [2, keys, 64], DType::F16);
        let padded = Array::random(&[1, 2, queries, keys.next_multiple_of(8)], 9).rounded(dtype);
        let value = |[_, head, query, key]: [usize; 4]| padded.values[(head * queries + query) * padded.shape[3] + key];
        let with_nan = Array::from_fn(padded.dims(), |at| if at[3] < keys { value(at) } else { f64::NAN });
        let bias = with_nan.tensor::<4>(&target.device, dtype).narrow(3, 0, keys);
        let meaning =
            Meaning::full().scoring(|score, at, _| score + value([0, at.head, at.q, at.kv].map(|at| at as usize)));
        let kernels = verify(target, &case, |_| Attention::new().bias(bias), &meaning);
        assert!(!kernels.contains(&"attention_copy"), "{kernels:?}");
    }
}

/// A tile has the queries of several heads, each with rows of its own in the bias.
fn bias_in_split_tiles(target: &Target) {
    for (shape @ [_, _, queries, keys], key_heads) in [([1, 4, 41, 2000], 2), ([2, 1, 36, 2501], 4)] {
        let case = Case::cross([2, 4, queries, 32], [key_heads, keys, 32], DType::F16);
        let case = case.learning(Array::random(&shape, 9).rounded(DType::F16));
        let meaning =
            Meaning::causal().scoring(|score, at, read| score + read.at(0, &[at.batch, at.head, at.q, at.kv]));
        let build = |learned: &Learned<'_>| causal().bias(learned.get::<4>(0).cast(DType::F16));
        assert_splits_keys(&verify(target, &case, build, &meaning));
    }
}

fn shared_bias_is_summed_over_the_batch(target: &Target) {
    let shapes = [(19, [1, 2, 49, 49], 32), (16, [1, 1, 70, 139], 64), (17, [1, 2, 7, 90], 136)];
    for ((batch, shape @ [_, _, queries, keys], size), &dtype) in shapes.into_iter().zip(target.dtypes().iter().cycle())
    {
        let case = Case::cross([batch, 2, queries, size], [1, keys, size], dtype).with_lse_gradient();
        let meaning =
            Meaning::causal().scoring(|score, at, read| score + read.at(0, &[at.batch, at.head, at.q, at.kv]));
        let kernels =
            verify(target, &case.learning_random(&shape), |learned| causal().bias(learned.get::<4>(0)), &meaning);
        assert!(kernels.contains(&"attention_bias_gradient"), "{kernels:?}");
    }
}

/// The main kernel still sums the gradient of another tensor.
fn shared_bias_under_rules(target: &Target) {
    let case = Case::cross([4, 2, 70, 32], [2, 140, 32], target.dtype());
    let case = case.learning_random(&[1, 2, 70, 140]).learning_random(&[2]);
    let lengths = [140, 0, 65, 17];
    let build = |learned: &Learned<'_>| {
        let (bias, slopes) = (lookup(learned.get::<4>(0)), lookup(learned.get::<1>(1)));
        Attention::new()
            .mask(Mask::keep(|at| ((at.kv + at.q + at.batch) % 3).ne(0)))
            .mask(Mask::key_lengths(vector(lengths.map(i64::from), DType::I32, &target.device)))
            .score(Score::from_fn(|score, at| score * slopes.at(at.head) + bias.at((0, at.head, at.q, at.kv))))
            .deterministic(true)
    };
    let meaning = Meaning::keeping(|at| (at.kv + at.q + at.batch) % 3 != 0 && at.kv < lengths[at.batch as usize])
        .scoring(|score, at, read| score * read.at(1, &[at.head]) + read.at(0, &[0, at.head, at.q, at.kv]));
    let kernels = verify(target, &case, build, &meaning);
    assert!(kernels.contains(&"attention_bias_gradient"), "{kernels:?}");
}

fn expanded_bias_is_not_copied(target: &Target) {
    for shape in [[1, 2, 1, 203], [1, 2, 150, 1], [2, 1, 1, 264]] {
        let keys = shape[3].max(203);
        let case = Case::cross([2, 2, 150, 64], [2, keys, 64], DType::F16);
        let case = case.learning(Array::random(&shape, 9).rounded(DType::F16));
        let [q, k, v, bias] =
            [&case.q, &case.k, &case.v, &case.learned[0]].map(|array| array.tensor(&target.plain_device(), case.dtype));
        let attention = target.forced(Attention::new().bias(bias.expand([shape[0], shape[1], 150, keys])));
        let (results, kernels) = launched(target, || attention.forward_with_lse(q, k, v));
        assert!(!kernels.contains(&"attention_copy"), "{kernels:?}");
        let meaning = Meaning::full().scoring(|score, at, read| score + read.at(0, &[at.batch, at.head, at.q, at.kv]));
        case.assert_outputs_meet(target, results, &meaning);
    }
}

#[track_caller]
fn assert_one_launch_for_each_pass(kernels: &[&str]) {
    // So few tiles may be split.
    let is_own = |name: &&&str| name.starts_with("attention_") && !name.ends_with("_sum_splits");
    let own: Vec<_> = kernels.iter().filter(is_own).collect();
    assert_eq!(own, [&"attention_ampere_forward", &"attention_ampere_backward"]);
}

fn short_sequences_take_one_tile(target: &Target) {
    let shapes = [(5, 16, 32), (17, 17, 64), (49, 49, 32), (64, 33, 128), (77, 77, 64), (128, 128, 64)];
    for ((queries, keys, size), &dtype) in shapes.into_iter().zip(target.dtypes().iter().cycle()) {
        let case = Case::cross([3, 2, queries, size], [2, keys, size], dtype).with_lse_gradient();
        assert_one_launch_for_each_pass(&verify(target, &case, |_| causal(), &Meaning::causal()));
    }
}

/// Few keys would leave a warp or two with more than their registers hold.
fn one_tile_is_shared_by_more_warps(target: &Target) {
    let shapes = [(40, 9, 64), (100, 16, 128), (70, 30, 80), (90, 70, 128), (33, 20, 256), (50, 60, 96)];
    for ((queries, keys, size), &dtype) in shapes.into_iter().zip(target.dtypes().iter().cycle()) {
        let case = Case::cross([2, 4, queries, size], [2, keys, size], dtype);
        case.verify(target, &Attention::new(), &Meaning::full());
    }
}

fn keys_behind_a_window_get_zeros(target: &Target) {
    let case = Case::cross([2, 2, 40, 40], [2, 1000, 40], target.dtype());
    let meaning = Meaning::keeping(|at| (0..100).contains(&at.distance));
    case.verify(target, &Attention::new().mask(Mask::last_keys(100)), &meaning);
}

/// Some cubes take a second item, and one case has a bias.
fn paired_cubes_share_their_loads(target: &Target) {
    let is_paired =
        |case: &Case, attention| plan_of(target, case, &target.forced(attention)).contains("pairs of cubes");
    let case = Case::cross([target.size(1, 3), 24, 250, 72], [24, 300, 72], target.dtype());
    assert!(is_paired(&case, Attention::new()) && !is_paired(&case, causal()));
    case.verify(target, &Attention::new(), &Meaning::full());

    let case = Case::cross([1, 2, 200, 136], [2, 136, 136], DType::F16);
    let case = case.learning(Array::random(&[1, 2, 200, 136], 9).rounded(DType::F16));
    assert!(is_paired(&case, Attention::new().bias(case.learned[0].tensor(&target.device, DType::F16))));
    let meaning = Meaning::full().scoring(|score, at, read| score + read.at(0, &[0, at.head, at.q, at.kv]));
    case.verify_learned(target, |learned| Attention::new().bias(learned.get::<4>(0).cast(DType::F16)), &meaning);
}

fn one_tile_under_rules(target: &Target) {
    for (queries, keys) in [(30, 30), (150, 100)] {
        let case = Case::cross([2, 4, queries, 32], [2, keys, 32], target.dtype());
        let case = case.learning_random(&[4]).learning_random(&[4, 50]);
        let kernels = verify(target, &case, with_rules, &meaning_of_rules());
        assert!(!kernels.contains(&"attention_ampere_postprocess"), "{kernels:?}");
    }
}

/// What one engine's forward saves, the other's backward reads.
fn passes_take_different_engines(target: &Target) {
    let shapes = [(300, 128, ["hopper_forward", "ampere_backward"]), (50, 200, ["ampere_forward", "hopper_backward"])];
    for (queries, keys, expected) in shapes {
        let case = Case::cross([3, 32, queries, 64], [32, keys, 64], DType::BF16).with_lse_gradient();
        let attend = |_: &Learned<'_>, [q, k, v]: [Tensor<4>; 3]| Attention::new().forward_with_lse(q, k, v);
        let (results, kernels) = launched(target, || case.run_with(target, attend));
        assert!(expected.iter().all(|name| kernels.iter().any(|kernel| kernel.ends_with(name))), "{kernels:?}");
        case.assert_meets(&results, &Meaning::full());
    }
}
