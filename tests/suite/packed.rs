//! Attention within the sequences of a pack.

use crate::{
    harness::{
        Array, Case, Meaning, Pack, Results, Target, as_batch, as_pack, assert_equal, assert_rounds_to,
        distinct_kernels, launched, vector,
    },
    masks::ints,
};
use burn::tensor::{DType, Int, Tensor, capture};
use burn_flash_attention::{Attention, Mask, Packing, Score, lookup, overwrite};
use std::ops::Range;

tests! {
    All: causal_in_a_pack, empty_sequences, tokens_outside_the_sequences, lengths_around_tile_edges,
        bands_follow_each_sequence, rules_see_a_sequence_and_its_tokens, built_in_rules, documents_stay_in_their_sequence,
        dropout,
        nan_stays_in_its_sequence, nan_reaches_no_other_tokens_gradient, neighbours_change_no_bit, wrong_offsets_are_mended, nothing_to_attend;
    Engines: many_short_sequences, deterministic_gradients, hidden_tiles_are_not_read, tables_follow_the_packing,
        layers_share_a_schedule_and_copy_nothing, new_lengths_compile_nothing, packed_without_a_host_read;
    TensorCores: every_tile_shape, few_long_sequences_are_split;
    Ampere: short_sequences_take_small_tiles;
}

fn causal() -> Attention {
    Attention::new().mask(Mask::causal())
}

/// The same sequences, said in each way.
fn packings(pack: &Pack, target: &Target) -> [Packing; 3] {
    let [offsets, _] = pack.offsets(&target.device);
    [
        Packing::offsets(offsets),
        Packing::lengths(vector(pack.lengths(), DType::I64, &target.device)),
        Packing::position_ids(vector(pack.position_ids(), DType::I64, &target.device)),
    ]
}

fn causal_in_a_pack(target: &Target) {
    let pack = Pack::of(&[3, 5]);
    let ramp = pack.case([1, 1], 64, DType::F16).ramp();
    let case = Case { v: ramp.v.map(|value| if value > 3.0 { value - 3.0 } else { value }), ..ramp };
    for packing in packings(&pack, target) {
        let expected = [1.0, 1.5, 2.0, 1.0, 1.5, 2.0, 2.5, 3.0].into_iter().flat_map(|mean| [mean; 64]);
        assert_rounds_to(&case.run_packed(target, &packing, |_| causal()).out.values, expected, DType::F16);
    }
}

#[track_caller]
fn assert_zero_rows(array: &Array, rows: Range<usize>) {
    for (head, row) in (0..array.shape[1]).flat_map(|head| rows.clone().map(move |row| (head, row))) {
        assert!(array.part(&[0, head, row]).iter().all(|&value| value == 0.0), "row {row} of head {head} is not zero");
    }
}

fn empty_sequences(target: &Target) {
    let pack = Pack::cross(&[0, 5, 3], &[4, 0, 3]);
    let case = pack.case([4, 1], 256, DType::BF16);
    let results = case.run_packed(target, &pack.packing(&target.device), |_| Attention::new());
    [&results.k, &results.v].into_iter().for_each(|gradient| assert_zero_rows(gradient, 0..4));
    [&results.out, &results.q].into_iter().for_each(|array| assert_zero_rows(array, 0..5));
    case.assert_meets(&results, &Meaning::full().within(&pack));
}

/// They do not meet the sinks either.
fn tokens_outside_the_sequences(target: &Target) {
    for (before, spare) in [(0, 3), (70, 200)] {
        let pack = Pack::of(&[5, 8]).between(before, spare);
        let case = pack.case([2, 1], 64, DType::F16).learning_random(&[2]).with_lse_gradient();
        let results = case.run_packed(target, &pack.packing(&target.device), |learned| causal().sinks(learned.get(0)));
        for array in [&results.out, &results.q, &results.k, &results.v] {
            assert_zero_rows(array, 0..before);
            assert_zero_rows(array, before + 13..before + 13 + spare);
        }
        case.assert_meets(&results, &Meaning::causal().with_sinks(0).within(&pack));
    }
}

fn ragged() -> Pack {
    Pack::of(&[1, 63, 64, 0, 65, 129, 2, 200])
}

fn lengths_around_tile_edges(target: &Target) {
    let pack = target.size(ragged(), Pack::of(&[1, 63, 64, 0, 65, 127, 128, 129, 2, 191, 193, 700, 257]));
    for &dtype in target.dtypes() {
        pack.case([4, 2], 16, dtype).verify_packed(target, &pack, &causal(), Meaning::causal());
    }
    pack.case([2, 2], 16, target.dtype()).verify_packed(target, &pack, &Attention::new(), Meaning::full());
}

fn every_tile_shape(target: &Target) {
    let pack = ragged().between(3, 5);
    for size in [64, 80, 128, 256] {
        for is_deterministic in [false, true] {
            verify_among_nan(target, &pack, [2, 1], size, &causal().deterministic(is_deterministic));
        }
    }
}

fn bands_follow_each_sequence(target: &Target) {
    let pack = Pack::cross(&[2, 5, 150, 70, 1], &[5, 2, 90, 200, 130]);
    let case = pack.case([2, 1], 16, target.dtype());
    let bands = [
        (Mask::causal(), Meaning::causal()),
        (Mask::causal_top_left(), Meaning::keeping(|at| at.kv <= at.q)),
        (Mask::window(20, 70), Meaning::keeping(|at| (-70..=20).contains(&at.distance))),
        (
            Mask::last_keys(9) & Mask::causal_top_left(),
            Meaning::keeping(|at| (0..9).contains(&at.distance) && at.kv <= at.q),
        ),
    ];
    for (mask, meaning) in bands {
        case.verify_packed(target, &pack, &Attention::new().mask(mask), meaning);
    }
}

fn rules_see_a_sequence_and_its_tokens(target: &Target) {
    let pack = Pack::cross(&[30, 150, 0, 140], &[50, 200, 7, 131]).between(5, 2);
    let [queries, keys] = pack.tokens();
    let case = pack
        .case([2, 1], 16, target.dtype())
        .learning_random(&[4, 2, 9])
        .learning_random(&[keys])
        .learning_random(&[queries]);
    let results = case.run_packed(target, &pack.packing(&target.device), |learned| {
        let (table, by_key, by_query) =
            (lookup(learned.get::<3>(0)), lookup(learned.get::<1>(1)), lookup(learned.get::<1>(2)));
        Attention::new()
            .mask(Mask::keep(|at| {
                (at.kv / 64).ne(at.batch + at.head) & ((at.q_token + at.kv_token) % 7).ne(0) | at.q.eq(3)
            }))
            .score(Score::from_fn(|score, at| {
                score
                    + table.at((at.batch, at.head, at.distance + 4))
                    + by_key.at(at.kv_token) * by_query.at(at.q_token)
            }))
    });
    let meaning =
        Meaning::keeping(|at| at.kv / 64 != at.batch + at.head && (at.q_token + at.kv_token) % 7 != 0 || at.q == 3)
            .scoring(|score, at, read| {
                score
                    + read.at(0, &[at.batch, at.head, at.distance + 4])
                    + read.at(1, &[at.kv_token]) * read.at(2, &[at.q_token])
            });
    case.assert_meets(&results, &meaning.within(&pack));
}

fn built_in_rules(target: &Target) {
    let (pack, limits, device) = (Pack::of(&[40, 150, 90]), [40, 70, 0], &target.device);
    let ids: Vec<i32> = (0..280).map(|token| token / 50).collect();
    let case = pack.case([2, 1], 16, target.dtype()).learning_random(&[2]).learning_random(&[3, 1, 150, 150]);
    let results = case.run_packed(target, &pack.packing(device), |learned| {
        Attention::new()
            .mask(Mask::documents(ints(&ids, [1, 280], device)) & Mask::key_lengths(ints(&limits, [3], device)))
            .score(Score::softcap(2.0))
            .score(Score::alibi(learned.get(0).abs() / 16.0))
            .bias(learned.get(1))
    });
    let meaning = Meaning::keeping(|at| at.q_token / 50 == at.kv_token / 50 && at.kv < limits[at.batch as usize])
        .scoring(|score, at, read| {
            let slope = read.at(0, &[at.head]).abs() / 16.0;
            2.0 * (score / 2.0).tanh() - slope * f64::from(at.distance.abs()) + read.at(1, &[at.batch, 0, at.q, at.kv])
        });
    case.assert_meets(&results, &meaning.within(&pack));

    let by_sequence: Vec<i32> = (0..450).map(|flat| flat % 150 / (20 + flat / 150)).collect();
    let attention = Attention::new().mask(Mask::documents(ints(&by_sequence, [3, 150], device)));
    let meaning = Meaning::keeping(|at| at.q / (20 + at.batch) == at.kv / (20 + at.batch));
    pack.case([2, 1], 16, target.dtype()).verify_packed(target, &pack, &attention, meaning);
}

/// The second sequence has queries before its first key, and the ids before that key are the first sequence's.
fn documents_stay_in_their_sequence(target: &Target) {
    let (pack, ids) = (Pack::cross(&[20, 50], &[30, 20]), (0..50).map(|token| token / 10).collect::<Vec<_>>());
    let attention = Attention::new().mask(Mask::documents(ints(&ids, [1, 50], &target.device)));
    let meaning = Meaning::keeping(|at| at.position.max(0) / 10 == at.kv / 10);
    pack.case([2, 1], 16, target.dtype()).verify_packed(target, &pack, &attention, meaning);
}

/// With q zero and v the identity, the output shows which weights stay.
fn dropout(target: &Target) {
    let (pack, dtype) = (Pack::of(&[20, 24, 20]), target.dtype());
    let run = |case: &Case| {
        target.device.sync().unwrap();
        target.device.seed(7);
        case.run_packed(target, &pack.packing(&target.device), |_| Attention::new().dropout(0.5))
    };
    let case = pack.case([2, 2], 64, dtype);
    let identity = Array::from_fn([1, 2, 64, 64], |[.., row, channel]| f64::from(row == channel));
    let factors =
        run(&Case { v: identity, ..case.clone().ramp() }).out.map(|weight| if weight > 0.0 { 2.0 } else { 0.0 });
    let retained = factors.values.iter().sum::<f64>() / 2.0 / (2.0 * (400.0 + 576.0 + 400.0));
    assert!((0.45..0.55).contains(&retained), "{retained} of the weights stay");
    assert_ne!(factors.part(&[0, 0, 0])[..20], factors.part(&[0, 0, 44])[44..], "two sequences have one pattern");
    case.assert_meets(&run(&case), &Meaning::full().with_dropout(&factors).within(&pack));
}

/// `array`, with the rows that are `chosen` taken from `other`.
fn with_rows(array: &Array, other: &Array, chosen: impl Fn(usize) -> bool) -> Array {
    let row_len: usize = array.shape[3..].iter().product();
    let pick =
        |flat: usize| if chosen(flat / row_len % array.shape[2]) { other.values[flat] } else { array.values[flat] };
    Array { shape: array.shape.clone(), values: (0..array.values.len()).map(pick).collect() }
}

/// Every other sequence is all NaN, and so are the tokens outside. The two halves make a whole result.
fn verify_among_nan(target: &Target, pack: &Pack, heads: [usize; 2], size: usize, attention: &Attention) {
    let case = pack.case(heads, size, target.dtype());
    let is_in = |parity: usize, row: usize| pack.sequence_of(row).is_some_and(|(number, ..)| number % 2 == parity);
    let [even, odd] = [0, 1].map(|parity| {
        let spoil = |array: &Array| with_rows(&array.map(|_| f64::NAN), array, |row| is_in(parity, row));
        let [q, k, v, out_gradient] = [&case.q, &case.k, &case.v, &case.out_gradient].map(spoil);
        Case { q, k, v, out_gradient, ..case.clone() }
            .run_packed(target, &pack.packing(&target.device), |_| attention.clone())
    });
    let join = |part: fn(&Results) -> &Array| with_rows(part(&even), part(&odd), |row| is_in(1, row));
    let results = Results {
        out: join(|results| &results.out),
        lse: join(|results| &results.lse),
        q: join(|results| &results.q),
        k: join(|results| &results.k),
        v: join(|results| &results.v),
        ..even.clone()
    };
    case.assert_meets(&results, &Meaning::causal().within(pack));
}

fn nan_stays_in_its_sequence(target: &Target) {
    let pack = Pack::of(&[5, 7, 130, 3, 60, 70]).between(2, 9);
    verify_among_nan(target, &pack, [2, 1], 16, &causal());
    verify_among_nan(target, &pack, [2, 1], 16, &Attention::new().mask(Mask::keep(|at| at.distance.ge(0))));
}

fn nan_reaches_no_other_tokens_gradient(target: &Target) {
    let pack = Pack::of(&[5, 7, 4]);
    let clean = pack.case([1, 1], 16, target.dtype()).learning_random(&[16]);
    let v = with_rows(&clean.v, &clean.v.map(|_| f64::NAN), |row| (5..12).contains(&row));
    let [clean, spoiled] = [clean.clone(), Case { v, ..clean }].map(|case| {
        let results = case.run_packed(target, &pack.packing(&target.device), |learned| {
            let by_token = lookup(learned.get::<1>(0));
            Attention::new()
                .score(Score::from_fn(|score, at| score * by_token.at(at.q_token) + by_token.at(at.kv_token)))
        });
        [&results.learned[0].values[..5], &results.learned[0].values[12..]].concat()
    });
    let largest = clean.iter().fold(0.0, |largest: f64, value| largest.max(value.abs()));
    // Atomic adds may come in another order.
    assert!(clean.iter().zip(&spoiled).all(|(clean, spoiled)| (clean - spoiled).abs() < largest * 1e-6), "{spoiled:?}");
}

fn neighbours_change_no_bit(target: &Target) {
    let pack = Pack::cross(&[3, 70], &[400, 9]);
    let case = pack.case([1, 1], 64, target.dtype());
    let huge = Case { q: with_rows(&case.q, &case.q.map(|value| value * 1000.0), |row| row >= 3), ..case.clone() };
    let [calm, loud] =
        [case, huge].map(|case| case.run_packed(target, &pack.packing(&target.device), |_| Attention::new()));
    assert_eq!(
        (&calm.out.values[..3 * 64], &calm.lse.values[..3]),
        (&loud.out.values[..3 * 64], &loud.lse.values[..3])
    );
}

fn wrong_offsets_are_mended(target: &Target) {
    let (device, huge) = (&target.device, i64::from(i32::MAX));
    let mended = |offsets: &[usize]| Pack {
        query_offsets: offsets.into(),
        key_offsets: offsets.into(),
        spare: 150 - offsets[offsets.len() - 1],
    };
    let wide = |values: &[i64]| vector(values.iter().copied(), DType::I64, device);
    let wrong = [
        (Packing::offsets(wide(&[-5, 90, 20, 1 << 40, 100])), mended(&[0, 90, 90, 150, 150])),
        (Packing::offsets(wide(&[140, 3, i64::MIN, 145])), mended(&[140, 140, 140, 145])),
        (Packing::lengths(wide(&[-3, 70, huge, huge, huge, 4])), mended(&[0, 0, 70, 150, 150, 150, 150])),
        (
            Packing::position_ids(vector((0..150).map(|token| (token - 80) * 1000), DType::I64, device)),
            mended(&[0, 80, 150]),
        ),
    ];
    for (packing, pack) in wrong {
        let case = pack.case([2, 1], 16, target.dtype());
        let results = case.run_packed(target, &packing, |_| Attention::new().mask(Mask::keep(|at| at.distance.ge(0))));
        case.assert_meets(&results, &Meaning::causal().within(&pack));
    }
}

fn nothing_to_attend(target: &Target) {
    for pack in
        [Pack::of(&[]).between(0, 9), Pack::of(&[0, 0]), Pack::cross(&[3, 4], &[0, 0]), Pack::cross(&[0, 0], &[3, 4])]
    {
        let [queries, keys] = pack.tokens();
        let leaves = [queries, keys, keys]
            .map(|tokens| Tensor::<3>::ones([tokens, 2, 16], (&target.device, target.dtype())).require_grad());
        let [q, k, v] = leaves.clone();
        let out = target.forced(causal()).forward_packed(q, k, v, &pack.packing(&target.device));
        assert_equal(&Array::of(out.clone()), &Array::full(&[queries, 2, 16], 0.0));
        let gradients = out.backward();
        for leaf in leaves.iter().filter(|_| queries > 0) {
            assert_equal(&Array::of(leaf.grad(&gradients).unwrap()), &Array::full(&leaf.dims(), 0.0));
        }
    }
}

/// There are more of them than cubes, and than units in a scan.
fn many_short_sequences(target: &Target) {
    let pack = Pack::of(&(0..300).map(|number| 1 + number % 3).collect::<Vec<_>>());
    let case = pack.case([2, 1], 16, target.dtype());
    for packing in packings(&pack, target) {
        case.assert_meets(&case.run_packed(target, &packing, |_| causal()), &Meaning::causal().within(&pack));
    }
}

fn deterministic_gradients(target: &Target) {
    let pack = ragged();
    let case = pack.case([4, 1], 16, target.dtype()).learning_random(&[4]);
    let run = || {
        case.run_packed(target, &pack.packing(&target.device), |learned| {
            causal().sinks(learned.get(0)).deterministic(true)
        })
    };
    let first = run();
    case.assert_meets(&first, &Meaning::causal().with_sinks(0).within(&pack));
    (0..target.size(1, 20)).for_each(|_| run().assert_equal(&first));
}

fn hidden_tiles_are_not_read(target: &Target) {
    let by_pair = Mask::keep(|at| (at.kv / 256).ne(1) & at.kv.ne(at.q));
    // So small a pack splits its keys under a mask of the keys alone, and splits have no lists up to 1,024 keys.
    let by_key = Mask::keep(|at| (at.kv / 256).ne(1));
    for (mask, length, keeps_diagonal) in [(by_pair, 800, false), (by_key, 1050, true)] {
        let pack = Pack::of(&[37, length]);
        let is_hidden = |row: usize| (37 + 256..37 + 512).contains(&row);
        let clean = pack.case([1, 1], 16, target.dtype());
        let [k, v] = [&clean.k, &clean.v].map(|array| with_rows(array, &array.map(|_| f64::NAN), is_hidden));
        let attention = Attention::new().mask(mask);
        let results =
            Case { k, v, ..clean.clone() }.run_packed(target, &pack.packing(&target.device), |_| attention.clone());
        let meaning = Meaning::keeping(|at| at.kv / 256 != 1 && (keeps_diagonal || at.kv != at.q));
        clean.assert_meets(&results, &meaning.within(&pack));
    }
}

/// One mask meets other offsets for as many tokens: in a new packing, and overwritten in an old one.
fn tables_follow_the_packing(target: &Target) {
    let attention = Attention::new().mask(Mask::keep(|at| (at.q / 128).eq(at.kv / 128)));
    let packs = [[300, 100], [30, 370], [199, 201]].map(|lengths| Pack::of(&lengths));
    let [offsets, _] = packs[0].offsets(&target.device);
    let kept = Packing::offsets(offsets.clone());
    for pack in &packs {
        let (case, meaning) =
            (pack.case([1, 1], 16, target.dtype()), || Meaning::keeping(|at| at.q / 128 == at.kv / 128));
        case.verify_packed(target, pack, &attention, meaning());
        overwrite(&offsets, pack.offsets(&target.device)[0].clone()).unwrap();
        case.assert_meets(&case.run_packed(target, &kept, |_| attention.clone()), &meaning().within(pack));
    }
}

fn layers_share_a_schedule_and_copy_nothing(target: &Target) {
    let (pack, device) = (ragged(), target.plain_device());
    let x = Array::random(&[2, pack.tokens()[0], 16], 1).tensor::<3>(&device, DType::F16).swap_dims(0, 1);
    let (attention, packing) = (target.forced(causal()), pack.packing(&device));
    let (_out, kernels) =
        launched(target, || (0..3).fold(x, |x, _| attention.forward_packed(x.clone(), x.clone(), x, &packing)));
    let kernels: Vec<_> = kernels.into_iter().filter(|&name| name != "attention_zero").collect();
    assert!(
        matches!(kernels[..], ["attention_schedule", a, b, c] if [a, b, c].iter().all(|name| name.ends_with("_forward"))),
        "{kernels:?}"
    );
}

fn new_lengths_compile_nothing(target: &Target) {
    let device = target.plain_device();
    let call = |sequences: usize| {
        let pack = Pack::of(&vec![260 + sequences * 7; sequences]);
        let x = Array::full(&[pack.tokens()[0], 1, 16], 0.5).tensor::<3>(&device, DType::F16);
        target.forced(causal()).forward_packed(x.clone(), x.clone(), x, &pack.packing(&device))
    };
    // The schedule, the pass, and perhaps the clearing of its queue. These lengths are of one class.
    let kernels = distinct_kernels(target, || (1..7).map(call).collect::<Vec<_>>());
    assert!(kernels <= 3, "{kernels}");
}

/// A kind of packing, and the values of its tensor.
type Way = (fn(Tensor<1, Int>) -> Packing, fn(&Pack) -> Vec<i64>);

/// Both passes are captured once for each way of saying the sequences, and replayed for other lengths.
fn packed_without_a_host_read(target: &Target) {
    let (heads, scale) = target.size(([4, 2], 1), ([32, 4], 4));
    let packs = [[50, 10, 90], [1, 148, 1], [70, 79, 1]].map(|lengths| Pack::of(&lengths.map(|length| length * scale)));
    let (case, device) = (packs[0].case(heads, 64, DType::BF16), target.plain_device());
    let [q, k, v, incoming] =
        [&case.q, &case.k, &case.v, &case.out_gradient].map(|array| array.tensor::<4>(&device, DType::BF16));
    let ways: [Way; 3] = [
        (Packing::offsets, |pack| pack.query_offsets.iter().map(|&offset| offset as i64).collect()),
        (Packing::lengths, |pack| pack.lengths().collect()),
        (Packing::position_ids, |pack| pack.position_ids().collect()),
    ];
    for (packing, values) in ways {
        let source = vector(values(&packs[0]), DType::I32, &device);
        let packing = packing(source.clone());
        let mut graph = capture(&device, || {
            let leaves = [&q, &k, &v].map(|input| input.clone().autodiff().require_grad());
            let [q, k, v] = leaves.clone().map(as_pack);
            let (out, lse) = as_batch(target.forced(causal()).forward_packed_with_lse(q, k, v, &packing));
            let gradients = crate::backward_from::seeded(out.clone(), incoming.clone()).backward();
            (out.inner(), lse.inner(), leaves.map(|leaf| leaf.grad(&gradients).unwrap()))
        });
        assert_eq!(graph.is_hardware(), target.records_graphs());
        for pack in &packs[1..] {
            overwrite(&source, vector(values(pack), DType::I32, &device)).unwrap();
            // SAFETY: the tensors that the graph reads are alive, and nothing else uses the device.
            let (out, lse, gradients) = unsafe { graph.replay() }.clone();
            let results = Results::new(Array::of(out), Array::of(lse), gradients.map(Array::of));
            case.assert_meets(&results, &Meaning::causal().within(pack));
        }
    }
}

fn plan_of(target: &Target, pack: &Pack, heads: [usize; 2], size: usize) -> String {
    let (case, device) = (pack.case(heads, size, target.dtype()), &target.device);
    let [q, k, v] = [&case.q, &case.k, &case.v].map(|array| as_pack(array.tensor(device, case.dtype)));
    target.forced(causal()).plan_packed(&q, &k, &v, &pack.packing(device)).unwrap().to_string()
}

fn few_long_sequences_are_split(target: &Target) {
    for (pack, heads) in
        [(Pack::cross(&[3, 40, 0], &[5000, 700, 9]), [4, 1]), (Pack::cross(&[900, 5], &[130, 70]), [6, 1])]
    {
        let (pack, size) = (pack.between(2, 3), 64);
        assert!(
            plan_of(target, &pack, heads, size).contains("may be split"),
            "{}",
            plan_of(target, &pack, heads, size)
        );
        pack.case(heads, size, target.dtype()).verify_packed(target, &pack, &causal(), Meaning::causal());
    }
    let pack = Pack::of(&[700, 3, 500]).between(1, 1);
    assert!(plan_of(target, &pack, [8, 1], 32).contains("may be split"));
    verify_among_nan(target, &pack, [8, 1], 32, &causal());
}

/// The longer ones among them are left to the usual kernels.
fn short_sequences_take_small_tiles(target: &Target) {
    // The first pack is small enough for one tier. The last has too few key heads for a second one in backward.
    for (count, heads, has_tiers) in [(50, [8, 4], false), (400, [8, 4], true), (120, [64, 1], true)] {
        let lengths: Vec<_> =
            (0..count).map(|sequence| sequence * 7 % 23).chain([31, 32, 33, 63, 64, 65, 200]).collect();
        let pack = Pack::of(&lengths).between(1, 2);
        let plan = plan_of(target, &pack, heads, 32);
        assert!(plan.starts_with("Ampere") || has_tiers, "{plan}");
        assert_eq!(plan.contains("small tiles"), has_tiers, "{plan}");
        verify_among_nan(target, &pack, heads, 32, &causal());
        verify_among_nan(target, &pack, heads, 32, &Attention::new().mask(Mask::keep(|at| at.distance.ge(0))));
    }
}
