//! Describing a pack: its helpers, its check, and the calls that are refused.

use crate::harness::{Array, Target, assert_equal, launched, panic_message, vector};
use burn::tensor::{DType, Int, Tensor};
use burn_flash_attention::{Attention, Mask, Packing};

tests! {
    Host: pack_and_unpack_on_flex, helpers_survive_wrong_offsets, validation_names_the_fault, batches_that_do_not_fit;
    Portable: pack_and_unpack;
    All: calls_that_are_refused;
}

fn list(values: Tensor<1, Int>) -> Vec<i64> {
    values.into_data().iter().collect()
}

fn pack_and_unpack_on_flex(target: &Target) {
    pack_and_unpack(target);
}

/// The padding holds NaN.
fn pack_and_unpack(target: &Target) {
    let ints = |values: &[i64]| vector(values.iter().copied(), DType::I32, &target.device);
    let is_real = |batch: usize, row: usize| row < [2, 4, 1][batch];
    let padded =
        |padding: f64| {
            Array::from_fn([3, 4, 2], |[batch, row, channel]| {
                if is_real(batch, row) { (batch * 100 + row * 10 + channel) as f64 } else { padding }
            })
        };
    let rows = [0.0, 10.0, 100.0, 110.0, 120.0, 130.0, 200.0];
    let packings = [
        (Packing::offsets(ints(&[0, 2, 6, 7])), 9),
        (Packing::lengths(ints(&[2, 4, 1])), 9),
        (Packing::position_ids(ints(&[0, 1, 0, 1, 2, 3, 0])), 7),
    ];
    for (packing, tokens) in packings {
        let leaf = padded(f64::NAN).tensor::<3>(&target.device, DType::F32).require_grad();
        let packed: Tensor<2> = packing.pack(leaf.clone(), tokens);
        let expected =
            Array::from_fn([tokens, 2], |[row, channel]| rows.get(row).map_or(0.0, |first| first + channel as f64));
        assert_equal(&Array::of(packed.clone()), &expected);
        assert_eq!(list(packing.positions(tokens)), [0, 1, 0, 1, 2, 3, 0, 0, 0][..tokens]);

        let unpacked: Tensor<3> = packing.unpack(packed, [3, 4]);
        assert_equal(&Array::of(unpacked.clone()), &padded(0.0));
        let ones = Array::from_fn([3, 4, 2], |[batch, row, _]| f64::from(is_real(batch, row)));
        assert_equal(&Array::of(leaf.grad(&unpacked.backward()).unwrap()), &ones);
    }
}

fn helpers_survive_wrong_offsets(target: &Target) {
    let packing = Packing::offsets(vector([1, -4, 4, 1 << 40], DType::I64, &target.device));
    let ids = vector(1..=6, DType::I32, &target.device).reshape([3, 2]);
    let packed: Tensor<1, Int> = packing.pack(ids, 6);
    assert_eq!(list(packed.clone()), [0, 3, 4, 0, 5, 6]);
    assert_eq!(list(packing.positions(6)), [0, 0, 1, 2, 0, 1]);
    assert_eq!(list(packing.unpack::<2, 1, _>(packed, [3, 2]).flatten(0, 1)), [0, 0, 3, 4, 5, 6]);
}

fn validation_names_the_fault(target: &Target) {
    let ints = |values: &[i64]| vector(values.iter().copied(), DType::I64, &target.device);
    let wrong = [
        (Packing::offsets(ints(&[0, 3, 2])), "offsets holds 2 at [2], after 3"),
        (Packing::offsets(ints(&[-1, 3])), "holds -1 at [0], which is negative"),
        (
            Packing::cross(ints(&[0, 3]), ints(&[0, 1 << 40])),
            "key offsets holds 1099511627776 at [1], which is past the 4 tokens",
        ),
        (Packing::lengths(ints(&[3, 2])), "lengths holds 2 at [1], which brings the sum to 5"),
        (Packing::position_ids(ints(&[0, 1, 0, 2])), "holds 2 at [3], where 1 is due"),
        (Packing::position_ids(ints(&[0, 1])), "the position ids number 2; pass 4"),
    ];
    for (packing, expected) in wrong {
        let message = packing.validate(4, 4).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    for packing in [
        Packing::offsets(ints(&[1, 1, 3])),
        Packing::lengths(ints(&[0, 4])),
        Packing::position_ids(ints(&[0, 0, 1, 0])),
    ] {
        assert_eq!(packing.validate(4, 4), Ok(()));
    }
}

fn batches_that_do_not_fit(target: &Target) {
    let packing = Packing::lengths(vector([1, 2], DType::I32, &target.device));
    let message = panic_message(|| packing.pack::<2, 3, _>(Tensor::<3>::zeros([3, 2, 1], &target.device), 3));
    assert!(message.contains("has 3 entries, but the packing has 2 sequences"), "{message}");
    let message = panic_message(|| Packing::offsets(Tensor::empty([0], &target.device)).positions(4));
    assert!(message.contains("one more than the sequences"), "{message}");
}

fn calls_that_are_refused(target: &Target) {
    let ints = |len: i64| vector(0..len, DType::I32, &target.device);
    let (plain, same) = (Attention::new(), [[6, 2, 16]; 3]);
    let by_three = Attention::new().mask(Mask::key_lengths(ints(3)));
    let short_ids = Attention::new().mask(Mask::documents(ints(5).unsqueeze()));
    let calls = [
        (
            &plain,
            [[6, 2, 16], [6, 2, 8], [6, 2, 8]],
            Packing::offsets(ints(3)),
            "head sizes of q and k differ: q is [6, 2, 16]",
        ),
        (&plain, [[6, 2, 16], [6, 2, 16], [5, 2, 16]], Packing::offsets(ints(3)), "pass q as [Tq, Hq, D]"),
        (&plain, [[6, 2, 16], [7, 2, 16], [7, 2, 16]], Packing::lengths(ints(3)), "q has 6 tokens and k has 7"),
        (&plain, same, Packing::cross(ints(3), ints(4)), "the key offsets number 4; pass 3"),
        (&plain, same, Packing::offsets(ints(0)), "the offsets number 0"),
        (&plain, same, Packing::position_ids(ints(5)), "the position ids number 5; pass 6"),
        (&by_three, same, Packing::offsets(ints(3)), "has shape [3], but this call needs [2]"),
        (&short_ids, same, Packing::offsets(ints(3)), "has shape [1, 5], but this call needs [2, 6]"),
    ];
    for (attention, shapes, packing, expected) in calls {
        let [q, k, v] = shapes.map(|shape| Tensor::<3>::empty(shape, (&target.device, DType::F16)));
        let (result, kernels) =
            launched(target, || target.forced(attention.clone()).try_forward_packed(q, k, v, &packing));
        let message = result.unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
        assert!(!kernels.iter().any(|name| name.starts_with("attention_")), "{kernels:?}");
    }
}
