//! The built-in masks, and what they combine to.

use crate::{
    dense::spread,
    harness::{Array, At, Case, Meaning, Target, assert_rounds_to, launched},
};
use burn::tensor::{Bool, DType, Device, Int, Tensor, TensorData};
use burn_flash_attention::{Attention, Mask, Score, lookup};

tests! {
    All: window_off_by_one, windows, documents, documents_while_decoding, key_lengths, nan_past_key_lengths,
        broadcast_mask_or_bias, and_or_not, rule_called_past_the_end, mask_by_head, rule_undefined_where_hidden;
    Engines: broadcasts_are_not_copied;
    Host: sparsity_and_picture;
}

fn masked(mask: Mask) -> Attention {
    Attention::new().mask(mask)
}

pub fn ints<const D: usize>(values: &[i32], shape: [usize; D], device: &Device) -> Tensor<D, Int> {
    Tensor::from_data(TensorData::new(values.to_vec(), shape), device)
}

pub fn bools<const D: usize>(values: &[bool], shape: [usize; D], device: &Device) -> Tensor<D, Bool> {
    Tensor::from_data(TensorData::new(values.to_vec(), shape), device)
}

fn window_off_by_one(target: &Target) {
    let results = Case::new([1, 1, 8, 64], DType::F16).ramp().run(target, &masked(Mask::causal() & Mask::last_keys(4)));
    assert_rounds_to(&results.out.values, spread([1.0, 1.5, 2.0, 2.5, 3.5, 4.5, 5.5, 6.5], 64), DType::F16);
}

fn windows(target: &Target) {
    for &size in target.size(&[16][..], &[64, 128, 256]) {
        for (queries, keys) in target.size([(140, 200), (150, 70)], [(400, 530), (450, 270)]) {
            let case = Case::cross([1, 1, queries, size], [1, keys, size], target.dtype());
            for n in [0, 1, 64, 129, usize::MAX] {
                let meaning = Meaning::keeping(|at| at.distance >= 0 && (at.distance as usize) < n);
                case.verify(target, &masked(Mask::last_keys(n)), &meaning);
            }
            for (left, right) in [(0, 0), (5, 130), (128, 63), (usize::MAX, 7), (7, usize::MAX)] {
                let reach = |at: At| if at.distance < 0 { right } else { left };
                let meaning = Meaning::keeping(|at| at.distance.unsigned_abs() as usize <= reach(at));
                case.verify(target, &masked(Mask::window(left, right)), &meaning);
            }
        }
    }
}

/// Ids need be neither sorted nor contiguous.
fn documents(target: &Target) {
    let length = target.size(200, 700);
    let id = |batch: i32, token: i32| if batch == 0 { token / 150 } else { -(token / 37 % 3) };
    let ids: Vec<i32> = (0..2).flat_map(|batch| (0..length as i32).map(move |token| id(batch, token))).collect();
    for &size in target.size(&[16][..], &[64, 128, 256]) {
        let case = Case::cross([2, 2, length, size], [1, length, size], target.dtype());
        let mask = Mask::documents(ints(&ids, [2, length], &target.device));
        let same = |at: At| id(at.batch, at.q) == id(at.batch, at.kv);
        case.verify(target, &masked(mask.clone()), &Meaning::keeping(same));
        case.verify(target, &masked(mask & Mask::causal()), &Meaning::keeping(|at| same(at) && at.distance >= 0));
    }
}

fn documents_while_decoding(target: &Target) {
    let ids: Vec<i32> = (0..200).map(|token| token / 90).collect();
    let attention = masked(Mask::documents(ints(&ids, [1, 200], &target.device)) & Mask::causal());
    let meaning = Meaning::keeping(|at| (at.q + 170) / 90 == at.kv / 90 && at.distance >= 0);
    Case::cross([2, 1, 30, 16], [1, 200, 16], target.dtype()).verify(target, &attention, &meaning);
}

const LENGTHS: [i32; 7] = [0, 1, 64, 129, 200, 1000, -5];

fn key_lengths(target: &Target) {
    let case = Case::cross([7, 1, 70, 16], [1, 200, 16], target.dtype());
    let mask = Mask::key_lengths(ints(&LENGTHS, [7], &target.device));
    let exists = |at: At| at.kv < LENGTHS[at.batch as usize];
    case.verify(target, &masked(mask.clone()), &Meaning::keeping(exists));
    case.verify(target, &masked(mask & Mask::causal()), &Meaning::keeping(|at| exists(at) && at.distance >= 0));
}

fn nan_past_key_lengths(target: &Target) {
    for &size in target.size(&[16][..], &[64, 128, 256]) {
        // So many keys get a table on every engine.
        let mut case = Case::cross([7, 2, 70, size], [1, 260, size], target.dtype());
        for (batch, length) in LENGTHS.into_iter().enumerate() {
            for array in [&mut case.k, &mut case.v] {
                array.part_mut(&[batch, 0])[length.clamp(0, 260) as usize * size..].fill(f64::NAN);
            }
        }
        let mask = Mask::key_lengths(ints(&LENGTHS, [7], &target.device));
        let exists = |at: At| at.kv < LENGTHS[at.batch as usize];
        case.verify(target, &masked(mask.clone()), &Meaning::keeping(exists));
        let attention = masked(mask & Mask::keep(|at| (at.kv / 70).ne(1))).score(Score::softcap(3.0));
        let meaning =
            Meaning::keeping(|at| exists(at) && at.kv / 70 != 1).scoring(|score, _, _| 3.0 * (score / 3.0).tanh());
        case.verify(target, &attention, &meaning);
    }
}

fn broadcast_mask_or_bias(target: &Target) {
    for keys in [7, 127] {
        for shape in [[1, 1, 5, keys], [2, 1, 1, keys], [1, 3, 5, keys], [2, 3, 5, 1]] {
            let case = Case::cross([2, 3, 5, 64], [3, keys, 64], DType::F16).learning_random(&shape);
            let noise = Array::random(&shape, 77);
            let hidden: Vec<bool> = noise.values.iter().map(|&value| value > 0.3).collect();
            let place = |at: At| [at.batch, at.head, at.q, at.kv];
            let flat = |at| noise.range(&[0, 1, 2, 3].map(|axis| place(at)[axis] as usize % shape[axis])).start;
            let meaning =
                Meaning::keeping(|at| !hidden[flat(at)]).scoring(|score, at, read| score + read.at(0, &place(at)));
            let mask = Mask::hide(bools(&hidden, shape, &target.device));
            case.verify_learned(target, |learned| masked(mask).bias(learned.get(0)), &meaning);
        }
    }
}

fn broadcasts_are_not_copied(target: &Target) {
    let device = target.plain_device();
    let x = Array::random(&[2, 3, 120, 64], 1).tensor::<4>(&device, DType::F16);
    // Tensor cores would pad rows that are not whole octets.
    let bias = Array::random(&[1, 3, 120, 120], 2).tensor::<4>(&device, DType::F32);
    let attention = masked(Mask::hide(bools(&[false; 240], [2, 1, 1, 120], &device))).bias(bias);
    let (_out, kernels) = launched(target, || target.forced(attention).forward(x.clone(), x.clone(), x.clone()));
    assert!(kernels.iter().all(|name| name.starts_with("attention_") && *name != "attention_copy"), "{kernels:?}");
}

fn and_or_not(target: &Target) {
    let case = Case::cross([2, 1, 150, 16], [1, 210, 16], target.dtype());
    let lengths = || Mask::key_lengths(ints(&[30, 170], [2], &target.device));
    let exists = |at: At| at.kv < [30, 170][at.batch as usize];
    let either = masked(Mask::window(3, 4) | lengths() & !Mask::causal_top_left());
    case.verify(target, &either, &Meaning::keeping(|at| (-4..=3).contains(&at.distance) || exists(at) && at.kv > at.q));
    let neither = masked(!(Mask::last_keys(70) | lengths()));
    case.verify(target, &neither, &Meaning::keeping(|at| !((0..70).contains(&at.distance) || exists(at))));
    let shorter = masked(lengths()).mask(Mask::key_lengths(ints(&[100], [1], &target.device)));
    case.verify(target, &shorter, &Meaning::keeping(|at| exists(at) && at.kv < 100));
}

fn rule_called_past_the_end(target: &Target) {
    let values: Vec<i32> = (0..130).map(|token| token / 50).collect();
    let ids = lookup(ints(&values, [130], &target.device));
    let attention = masked(Mask::keep(|at| ids.at(at.q).eq(ids.at(at.kv))));
    Case::new([1, 1, 130, 64], DType::F16).verify(target, &attention, &Meaning::keeping(|at| at.q / 50 == at.kv / 50));
}

/// The query heads of one key head visit different tiles, and some visit none.
fn mask_by_head(target: &Target) {
    let length = target.size(150, 400);
    let attention = masked(Mask::keep(|at| at.distance.abs().lt(at.head * 60 - at.batch * 70)));
    let meaning = Meaning::keeping(|at| at.distance.abs() < at.head * 60 - at.batch * 70);
    Case::cross([2, 4, length, 16], [2, length, 16], target.dtype()).verify(target, &attention, &meaning);
}

fn rule_undefined_where_hidden(target: &Target) {
    let case = Case::new([1, 2, 150, 16], target.dtype()).learning_random(&[2]);
    let meaning = Meaning::causal().scoring(|score, at, read| {
        (score + read.at(0, &[at.head]) * f64::from(at.distance + 1).ln()) / f64::from(at.distance + 1).sqrt()
    });
    let build = |learned: &crate::harness::Learned<'_>| {
        let slopes = lookup(learned.get::<1>(0));
        masked(Mask::causal()).score(Score::from_fn(|score, at| {
            let span = (at.distance + 1).float();
            (score + slopes.at(at.head) * span.ln()) / span.sqrt()
        }))
    };
    case.verify_learned(target, build, &meaning);
}

fn sparsity_and_picture(target: &Target) {
    let causal = Mask::causal().sparsity([2, 3, 256, 256], &target.device).unwrap();
    assert_eq!(causal.visible(), 257.0 / 512.0);
    assert_eq!([causal.empty_tiles(), causal.partial_tiles(), causal.full_tiles()], [0.375, 0.25, 0.375]);

    let lengths = Mask::key_lengths(ints(&[64, 0], [2], &target.device));
    assert_eq!(lengths.sparsity([2, 1, 10, 128], &target.device).unwrap().full_tiles(), 0.25);
    assert!(lengths.sparsity([3, 1, 10, 128], &target.device).is_err());

    let picture = Mask::last_keys(2).sparsity([1, 1, 3, 3], &target.device).unwrap().to_string();
    assert_eq!(picture.lines().skip(1).collect::<Vec<_>>(), ["██· · ", "████· ", "· ████"]);
}
