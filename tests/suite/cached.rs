//! Attention to the keys of a cache, in the user's own tensors.

use crate::harness::{
    Array, Case, Meaning, Pack, Stored, Target, as_batch, as_pack, assert_equal, assert_rounds_to, client, launched,
    vector,
};
use burn::tensor::{DType, Int, Tensor, capture};
use burn_flash_attention::{Attention, CachedKeys, Engine, Mask, Precision, Score, lookup, overwrite};
use std::thread;

tests! {
    All: nan_in_unused_slots, decoding, many_short_sequences, more_splits_than_cubes, mixed_batches,
        group_and_head_sizes, rules, huge_scores_in_splits, wrong_lengths_and_pages_are_clamped, nothing_to_attend,
        calls_that_are_refused, one_query_of_many_heads, pages_behind_a_band_are_not_read;
    Engines: pools_are_read_in_place, replayed_with_other_tables,
        splits_merge_alike_every_time;
    Host: validation_names_the_fault;
    Hopper: steps_take_the_engine_that_suits_them;
    Ampere: decoding_in_a_graph_is_one_launch_for_a_layer;
}

fn causal() -> Attention {
    Attention::new().mask(Mask::causal())
}

fn attend(target: &Target, attention: &Attention, case: &Case, keys: &CachedKeys) -> (Tensor<4>, Tensor<3>) {
    let q = as_pack(case.q.tensor(&target.plain_device(), case.dtype));
    let attention = case.scale.into_iter().fold(target.forced(attention.clone()), Attention::scale);
    as_batch(attention.forward_cached_with_lse(q, keys))
}

/// Among how many cubes each tile of the one schedule of `keys` is split. The reference has no tiles.
#[track_caller]
fn splits(target: &Target, keys: &CachedKeys) -> Vec<usize> {
    let schedules = keys.splits();
    assert_eq!(schedules.len(), usize::from(target.engine.is_some()));
    schedules.concat()
}

/// In a contiguous cache, and in pages of each of `page_sizes`. Gives the [`splits`] in the last of those.
#[track_caller]
fn verify<'a>(
    target: &Target,
    case: &Case,
    pack: &'a Pack,
    page_sizes: &[usize],
    attention: &Attention,
    meaning: Meaning<'a>,
) -> Vec<usize> {
    let (meaning, capacity) = (meaning.within(pack), pack.lengths().max().unwrap() as usize + 3);
    let paged = page_sizes.iter().map(|&size| Stored::paged(case, pack, size));
    let mut split = Vec::new();
    for stored in [Stored::contiguous(case, pack, capacity)].into_iter().chain(paged) {
        let keys = stored.keys_of(pack, case.dtype, &target.plain_device());
        case.assert_outputs_meet(target, attend(target, attention, case, &keys), &meaning);
        split = splits(target, &keys);
    }
    split
}

fn nan_in_unused_slots(target: &Target) {
    let pack = Pack::cross(&[1; 3], &[1, 33, 128]);
    let positions: Vec<i64> = pack.position_ids().collect();
    let v = Array::from_fn([1, 1, 162, 64], |[_, _, token, _]| positions[token] as f64 + 1.0);
    let case = Case { v, ..pack.case([1, 1], 64, DType::F16).ramp() };
    for stored in [Stored::contiguous(&case, &pack, 128), Stored::paged(&case, &pack, 16)] {
        let keys = stored.keys(vector(pack.lengths(), DType::I64, &target.plain_device()), DType::F16);
        let out = Array::of(attend(target, &Attention::new(), &case, &keys).0);
        assert_rounds_to(&out.values, [1.0, 17.0, 64.5].into_iter().flat_map(|mean| [mean; 64]), DType::F16);
    }
}

/// The long sequence is split among cubes, and the short ones are not.
fn decoding(target: &Target) {
    let pack = Pack::cross(&[1; 5], &[target.size(1500, 20_000), 1, 64, 0, 130]);
    for &dtype in target.dtypes() {
        let case = pack.case([8, 2], target.size(32, 128), dtype);
        let splits = verify(target, &case, &pack, &[16, 256], &causal(), Meaning::causal());
        assert!(target.engine.is_none() || splits[0] > 1 && splits.ends_with(&[1; 4]), "{splits:?}");
    }
}

/// There are more tiles than a GPU takes at once, which makes for another kernel.
fn many_short_sequences(target: &Target) {
    let lengths: Vec<_> = (0..target.size(9, 70)).map(|sequence| sequence * 37 % 300).collect();
    let pack = Pack::cross(&vec![1; lengths.len()], &lengths);
    let case = pack.case([16, 8], target.size(8, 128), target.dtype());
    verify(target, &case, &pack, &[16], &causal(), Meaning::causal());

    if target.engine != Some(Engine::Ampere) {
        return;
    }
    let device = target.plain_device();
    let keys = Stored::paged(&case, &pack, 16).keys_of(&pack, case.dtype, &device);
    let plan = target.forced(causal()).plan_cached(&as_pack(case.q.tensor(&device, case.dtype)), &keys).unwrap();
    let is_crowded = 8 * lengths.len() > multiprocessors(target);
    assert_eq!(is_crowded, target.size(false, true), "this test does not suit the size of the card");
    // It loads half as much at a time, so that two cubes share a multiprocessor.
    assert!(!is_crowded || plan.to_string().contains("tiles of 16 x 32"), "{plan}");
}

pub fn multiprocessors(target: &Target) -> usize {
    client(target).properties().hardware.num_streaming_multiprocessors.unwrap_or(1) as usize
}

/// The cubes are one wave, of 132 multiprocessors or of 108, so some splits wait for a cube that has ended another tile.
/// With four key heads they are merged in two rounds. A second call finds the counters as the first left them.
fn more_splits_than_cubes(target: &Target) {
    let mut has_waited = false;
    for (sequences, key_heads, long) in [(11, 12, 12_000), (9, 12, 12_000), (11, 4, 28_000)] {
        let mut lengths: Vec<_> = (0..sequences).map(|sequence| sequence * 37 % 100).collect();
        let (length, size) = if target.engine == Some(Engine::Ampere) { (long, 64) } else { (4000, 8) };
        lengths[sequences - 3] = length;
        let pack = Pack::cross(&vec![1; sequences], &lengths);
        let case = pack.case([2 * key_heads, key_heads], size, target.dtype());
        let keys = Stored::paged(&case, &pack, 16).keys_of(&pack, case.dtype, &target.plain_device());
        for _ in 0..2 {
            case.assert_outputs_meet(target, attend(target, &causal(), &case, &keys), &Meaning::causal().within(&pack));
        }
        if target.engine == Some(Engine::Ampere) {
            let (splits, cubes) = (splits(target, &keys), multiprocessors(target));
            let is_one_wave = cubes % (sequences * key_heads) <= cubes / 4;
            has_waited |= is_one_wave && splits[sequences - 3] > 1 && splits.iter().sum::<usize>() * key_heads > cubes;
        }
    }
    assert!(has_waited || target.engine != Some(Engine::Ampere) || ![108, 132].contains(&multiprocessors(target)));
}

/// Two heads share a slot: in the decode kernel, with splits and without, and in the kernel for many short sequences.
fn one_query_of_many_heads(target: &Target) {
    let many: Vec<_> = (0..target.size(5, 120)).map(|sequence| sequence * 37 % 60).collect();
    for (heads, lengths) in [([12, 1], vec![target.size(300, 3000), 0, 70]), ([32, 1], vec![200]), ([32, 2], many)] {
        let pack = Pack::cross(&vec![1; lengths.len()], &lengths);
        verify(target, &pack.case(heads, 32, target.dtype()), &pack, &[16], &causal(), Meaning::causal());
    }
}

/// Decoding, speculation, a chunk of a prompt and a whole one, with spare queries.
fn mixed_batches(target: &Target) {
    for pack in [Pack::cross(&[1, 5, 0, 70, 131, 1], &[300, 21, 40, 200, 131, 1]), Pack::cross(&[40, 3], &[2500, 2])] {
        let pack = pack.between(0, 3);
        verify(target, &pack.case([4, 2], 32, target.dtype()), &pack, &[16, 32], &causal(), Meaning::causal());
    }
}

fn group_and_head_sizes(target: &Target) {
    let pack = Pack::cross(&[1, 3, 2], &[700, 50, 17]);
    let shapes = [([3, 3], 8, 8), ([7, 1], 20, 36), ([32, 1], 192, 128), ([6, 2], 256, 256)];
    for ([heads, key_heads], size, value_size) in shapes {
        let case = Case::cross([1, heads, 6, size], [key_heads, 767, value_size], target.dtype());
        verify(target, &case, &pack, &[16], &causal(), Meaning::causal());
    }
}

fn rules(target: &Target) {
    let device = target.plain_device();
    for queries in [[1, 2, 1], [90, 1, 7]] {
        let pack = Pack::cross(&queries, &[900, 70, 300]);
        let case = pack.case([6, 2], 32, target.dtype()).learning_random(&[6]).learning_random(&[6, 11]);
        let table = lookup(case.learned[1].tensor::<2>(&device, DType::F32));
        let attention = Attention::new()
            .mask(Mask::last_keys(600) & Mask::keep(|at| ((at.kv + at.head + at.batch + at.q_token) % 3).ne(0)))
            .mask(Mask::key_lengths(vector([900, 0, 290], DType::I32, &device)))
            .score(Score::softcap(3.0))
            .score(Score::from_fn(|score, at| score + table.at((at.head, at.distance))))
            .sinks(case.learned[0].tensor(&device, DType::F32));
        let meaning = Meaning::keeping(|at| {
            (0..600).contains(&at.distance)
                && (at.kv + at.head + at.batch + at.q_token) % 3 != 0
                && at.kv < [900, 0, 290][at.batch as usize]
        })
        .scoring(|score, at, read| 3.0 * (score / 3.0).tanh() + read.at(1, &[at.head, at.distance]));
        verify(target, &case, &pack, &[16], &attention, meaning.with_sinks(0));
    }
}

/// Parts are merged by their maxima, which are far apart here, or all equal.
fn huge_scores_in_splits(target: &Target) {
    let pack = Pack::cross(&[2], &[1500]);
    for scale in [30.0, -0.5, 0.0] {
        let case = pack.case([16, 1], 32, target.dtype()).scale(scale);
        let splits = verify(target, &case, &pack, &[], &causal(), Meaning::causal());
        assert!(splits.iter().all(|&splits| splits > 1), "{splits:?}");
    }
}

/// On a GPU, the long sequence has so many splits that they are merged in several rounds. Several threads share the keys.
fn splits_merge_alike_every_time(target: &Target) {
    let (long, size, calls) = target.size((if target.is_gpu { 9000 } else { 900 }, 8, 2), (140_000, 128, 250));
    let pack = Pack::cross(&[1; 23], &[vec![long], vec![9; 22]].concat());
    let (case, device) = (pack.case([4, 1], size, target.dtype()), target.plain_device());
    let keys = Stored::paged(&case, &pack, 16).keys_of(&pack, case.dtype, &device);
    let first = attend(target, &causal(), &case, &keys);
    case.assert_outputs_meet(target, first.clone(), &Meaning::causal().within(&pack));
    assert!(splits(target, &keys)[0] > target.size(1, 32), "{:?}", splits(target, &keys));
    let (expected, q) = (Array::of(as_pack(first.0)), as_pack(case.q.tensor(&device, case.dtype)));
    let attention = target.forced(causal());
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let outs: Vec<_> = (0..calls).map(|_| attention.forward_cached(q.clone(), &keys)).collect();
                outs.into_iter().for_each(|out| assert_equal(&Array::of(out), &expected));
            });
        }
    });
}

/// The pages that no query sees hold NaN, in the steps that the window starts in too. A window of 4 starts in the last
/// page, which ends in NaN. The sizes take each kind of load: of whole lines, of other rows, and of wide heads.
fn pages_behind_a_band_are_not_read(target: &Target) {
    let (few, many) = (Pack::cross(&[1, 2, 1], &[2000, 700, 20]), Pack::cross(&[90, 1], &[430, 340]));
    for (pack, size, page, window) in [
        (&few, 64, 16, 100),
        (&few, 40, 16, 4),
        (&few, 320, 16, 100),
        (&many, 64, 16, 100),
        (&many, 64, 64, 4),
        (&many, 64, 256, 30),
    ] {
        let clean = pack.case([4, 1], size, target.dtype());
        let mut spoiled = clean.clone();
        for (_, queries, keys) in pack.sequences() {
            let first_seen = (keys.len() - queries.len() + 1).saturating_sub(window);
            for token in keys.take(first_seen - first_seen % page) {
                [&mut spoiled.k, &mut spoiled.v]
                    .into_iter()
                    .for_each(|array| array.part_mut(&[0, 0, token]).fill(f64::NAN));
            }
        }
        let keys = Stored::paged(&spoiled, pack, page).keys_of(pack, clean.dtype, &target.plain_device());
        let results = attend(target, &Attention::new().mask(Mask::last_keys(window)), &clean, &keys);
        let meaning = Meaning::keeping(|at| (0..window as i32).contains(&at.distance));
        clean.assert_outputs_meet(target, results, &meaning.within(pack));
    }
}

/// They are stored `[pages, page size, heads, head size]`. Not even a lower precision copies them.
fn pools_are_read_in_place(target: &Target) {
    let (pack, device) = (Pack::cross(&[1, 1], &[200, 40]), target.plain_device());
    let dtype = *target.dtypes().iter().max_by_key(|dtype| dtype.size()).unwrap();
    let case = pack.case([4, 2], 32, dtype);
    let stored = Stored::paged(&case, &pack, 16);
    let [k, v] = stored.pools.each_ref().map(|pool| {
        let swapped = Array::from_fn([pool.shape[0], 16, 2, 32], |[page, row, head, channel]| {
            pool.part(&[page, head, row])[channel]
        });
        swapped.tensor::<4>(&device, dtype).swap_dims(1, 2)
    });
    let keys = stored.keys_of(&pack, dtype, &device).with_tensors(k, v);
    let (attention, q) = (target.forced(causal().precision(Precision::Bf16)), as_pack(case.q.tensor(&device, dtype)));
    let (results, kernels) = launched(target, || [(); 2].map(|()| attention.forward_cached_with_lse(q.clone(), &keys)));
    let count =
        |names: &[&str]| kernels.iter().filter(|kernel| names.iter().any(|name| kernel.ends_with(name))).count();
    let counts = [count(&["_schedule"]), count(&["_forward", "_decode"])];
    assert_eq!((counts, kernels.len() - count(&["_combine", "_zero"])), ([1, 2], 3), "{kernels:?}");
    case.assert_outputs_meet(target, as_batch(results[1].clone()), &Meaning::causal().within(&pack));
}

fn wrong_lengths_and_pages_are_clamped(target: &Target) {
    let device = target.plain_device();
    let ints = |values: &[i64]| vector(values.iter().copied(), DType::I64, &device);
    let [k, v] = [1, 2].map(|seed| Array::random(&[3, 2, 16, 32], seed).tensor::<4>(&device, target.dtype()));
    let q = Array::random(&[5, 4, 32], 3).tensor::<3>(&device, target.dtype());
    let run = |table: Option<[i64; 6]>, lengths: [i64; 3], offsets: [i64; 4]| {
        let keys = match table {
            Some(table) => CachedKeys::paged(k.clone(), v.clone(), ints(&table).reshape([3, 2]), ints(&lengths)),
            None => CachedKeys::contiguous(k.clone(), v.clone(), ints(&lengths)),
        };
        Array::of(target.forced(causal()).forward_cached(q.clone(), &keys.query_offsets(ints(&offsets))))
    };
    let wrong = run(Some([-1, 3, 1 << 40, i64::MIN, 1, 99]), [1 << 35, 33, -7], [-2, 2, 4, 1000]);
    assert_equal(&wrong, &run(Some([0, 2, 2, 0, 1, 2]), [32, 32, 0], [0, 2, 4, 5]));
    assert_equal(&run(None, [17, i64::MAX, -1], [1, 4, 2, 5]), &run(None, [16, 16, 0], [1, 4, 4, 5]));
}

fn nothing_to_attend(target: &Target) {
    let device = target.plain_device();
    let ones = |shape: [usize; 4]| Tensor::<4>::ones(shape, (&device, target.dtype()));
    let (lengths, table) =
        (vector([5, 5], DType::I32, &device), |width: usize| Tensor::<2, Int>::zeros([2, width], &device));
    let empty = [
        (2, CachedKeys::contiguous(ones([2, 1, 0, 16]), ones([2, 1, 0, 16]), lengths.clone())),
        (2, CachedKeys::paged(ones([0, 1, 16, 16]), ones([0, 1, 16, 16]), table(1), lengths.clone())),
        (2, CachedKeys::paged(ones([1, 1, 16, 16]), ones([1, 1, 16, 16]), table(0), lengths.clone())),
        (0, CachedKeys::contiguous(ones([2, 1, 8, 16]), ones([2, 1, 8, 16]), lengths)),
    ];
    for (tokens, keys) in empty {
        let out =
            target.forced(causal()).forward_cached(Tensor::ones([tokens, 2, 16], (&device, target.dtype())), &keys);
        assert_equal(&Array::of(out), &Array::full(&[tokens, 2, 16], 0.0));
    }
}

fn replayed_with_other_tables(target: &Target) {
    let (device, dtype) = (target.plain_device(), target.dtype());
    let [k, v] = [1, 2].map(|seed| Array::random(&[60, 2, 16, 32], seed).tensor::<4>(&device, dtype));
    let q = Array::random(&[4, 8, 32], 3).tensor::<3>(&device, dtype);
    let tables = |step: i64, lengths: [i64; 2], split: i64| {
        let table = vector((0..90).map(|entry| entry * step % 60), DType::I32, &device).reshape([2, 45]);
        (table, vector(lengths, DType::I32, &device), vector([0, split, 4], DType::I32, &device))
    };
    let keys =
        |(table, lengths, offsets)| CachedKeys::paged(k.clone(), v.clone(), table, lengths).query_offsets(offsets);
    let attend = |keys: &CachedKeys| target.forced(causal()).forward_cached(q.clone(), keys);
    let held = tables(1, [20, 30], 2);
    let recorded = keys(held.clone());
    let mut graph = capture(&device, || attend(&recorded));
    assert_eq!(graph.is_hardware(), target.records_graphs());
    for new in [tables(7, [720, 3], 1), tables(11, [0, 400], 0)] {
        overwrite(&held.0, new.0.clone()).unwrap();
        overwrite(&held.1, new.1.clone()).unwrap();
        overwrite(&held.2, new.2.clone()).unwrap();
        // SAFETY: the tensors that the graph reads are alive, and nothing else uses the device.
        let replayed = Array::of(unsafe { graph.replay() }.clone());
        assert_equal(&replayed, &Array::of(attend(&keys(new))));
    }
}

fn calls_that_are_refused(target: &Target) {
    let device = &target.device;
    let (pool, ints) =
        (|shape: [usize; 4]| Tensor::<4>::empty(shape, (device, DType::F16)), |len| vector(0..len, DType::I32, device));
    let contiguous =
        |size, sequences| CachedKeys::contiguous(pool([2, 1, 9, size]), pool([2, 1, 9, size]), ints(sequences));
    let paged = |page, rows: i64| {
        CachedKeys::paged(pool([4, 1, page, 16]), pool([4, 1, page, 16]), ints(rows).unsqueeze_dim(1), ints(2))
    };
    let q = |tokens: usize| Tensor::<3>::empty([tokens, 2, 16], (device, DType::F16));
    let calls = [
        (q(2), contiguous(8, 2), "head sizes of q and k differ: q is [2, 2, 16], k is [2, 1, 9, 8]"),
        (q(3), contiguous(16, 3), "the lengths number 3; pass 2"),
        (q(3), contiguous(16, 2), "3 queries do not divide among 2 sequences"),
        (q(3), contiguous(16, 2).query_offsets(ints(2)), "the query offsets number 2; pass 3"),
        (q(2), paged(16, 3), "the rows of the block table number 3; pass 2"),
        (q(2), paged(24, 2), "a page holds 24 keys"),
        (q(2), paged(8, 2), "a power of two from 16 on"),
        (q(2).require_grad(), paged(16, 2), "q is tracked by autodiff, but a cache has no gradient"),
    ];
    for (q, keys, expected) in calls {
        let message = target.forced(causal()).try_forward_cached(q, &keys).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

fn validation_names_the_fault(target: &Target) {
    let ints = |values: &[i64]| vector(values.iter().copied(), DType::I32, &target.device);
    let pool = || Tensor::<4>::empty([3, 1, 16, 8], &target.device);
    let paged =
        |lengths: &[i64]| CachedKeys::paged(pool(), pool(), ints(&[0, -1, 2, 3]).reshape([2, 2]), ints(lengths));
    assert_eq!(paged(&[16, 16]).validate(2), Ok(()));
    let wrong = [
        (paged(&[16, 17]), "the block table holds 3 at [1, 1], but there are 3 pages"),
        (paged(&[33, 1]), "lengths holds 33 at [0], but a sequence has room for 0 to 32 keys"),
        (paged(&[1, 1]).query_offsets(ints(&[0, 2, 1])), "query offsets holds 1 at [2], after 2"),
        (
            CachedKeys::contiguous(pool(), pool(), ints(&[1, -1, 1])).query_offsets(ints(&[0, 1, 2, 2])),
            "holds -1 at [1]",
        ),
    ];
    for (keys, expected) in wrong {
        let message = keys.validate(2).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

fn steps_take_the_engine_that_suits_them(target: &Target) {
    let device = target.plain_device();
    let step = |attention: Attention, queries: usize, dtype: DType| {
        let pool = || Tensor::<4>::ones([1, 1, 1024, 64], (&device, dtype));
        let keys = CachedKeys::contiguous(pool(), pool(), vector([1000], DType::I32, &device));
        launched(target, || attention.try_forward_cached(Tensor::ones([queries, 16, 64], (&device, dtype)), &keys))
    };
    for (queries, kernel) in [(1, "attention_ampere_decode"), (512, "attention_hopper_forward")] {
        let (_out, kernels) = step(causal(), queries, DType::F16);
        assert!(kernels.contains(&kernel), "{kernels:?}");
    }
    // Rounding it would copy the whole cache.
    let refused = step(causal().engine(Engine::Hopper).precision(Precision::Bf16), 512, DType::F32).0.unwrap_err();
    assert!(refused.to_string().contains("it does not read a cache of f32"), "{refused}");
}

/// The graph runs the closure to warm up, and then to record it.
fn decoding_in_a_graph_is_one_launch_for_a_layer(target: &Target) {
    let (pack, device) = (Pack::cross(&[1, 1], &[900, 40]), target.plain_device());
    let case = pack.case([4, 2], 64, DType::F16);
    let keys = Stored::paged(&case, &pack, 16).keys_of(&pack, case.dtype, &device);
    let (attention, q) = (target.forced(causal()), as_pack(case.q.tensor(&device, case.dtype)));
    let layers = || (0..5).fold(q.clone(), |q, _| attention.forward_cached(q, &keys));
    let expected = Array::of(layers());
    let (mut graph, kernels) = launched(target, || capture(&device, layers));
    let recorded = &kernels[kernels.iter().rposition(|&name| name == "attention_schedule").unwrap() + 1..];
    assert_eq!(recorded, ["attention_ampere_decode"; 5], "{kernels:?}");
    // SAFETY: the tensors that the graph reads are alive, and nothing else uses the device.
    assert_equal(&Array::of(unsafe { graph.replay() }.clone()), &expected);
}
