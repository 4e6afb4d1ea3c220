//! The bounds of a mask over a tile are sound: no tile is skipped, or taken whole, that Rust would not.
//!
//! The numbers are `param` values, so each operation is compiled once.

use super::check;
use crate::harness::{Array, Target};
use burn::tensor::{DType, Tensor};
use burn_flash_attention::{Attention, Mask, param, rule::IntExpr, select};
use proptest::prelude::*;

tests! {
    Portable: bounds_hold_every_value;
}

const LENGTH: i32 = 130;

type Operation = (fn(IntExpr, IntExpr) -> IntExpr, fn(i32, i32) -> i32);

const OPERATIONS: [Operation; 10] = [
    (|a, b| a + b, i32::wrapping_add),
    (|a, b| (a - b).abs(), |a, b| a.wrapping_sub(b).wrapping_abs()),
    (|a, b| a * b, i32::wrapping_mul),
    (|a, b| a / b, |a, b| if b == 0 { 0 } else { a.wrapping_div(b) }),
    (|a, b| a % b, |a, b| if b == 0 { 0 } else { a.wrapping_rem(b) }),
    (|a, b| (-a).min(b), |a, b| a.wrapping_neg().min(b)),
    (|a, b| a >> b, |a, b| a.wrapping_shr(b as u32)),
    (|a, b| a & b, |a, b| a & b),
    (|a, b| select(a.lt(b), a, -b), |a, b| if a < b { a } else { b.wrapping_neg() }),
    (|a, b| (a.eq(b) ^ a.le(0)).int(), |a, b| ((a == b) != (a <= 0)).into()),
];

/// Each operand is a line, over the queries or over the keys. The limit is the result at one pair, so that it cuts.
fn bounds_hold_every_value(target: &Target) {
    let zeros = Tensor::<4>::zeros([1, OPERATIONS.len(), LENGTH as usize, 1], (&target.plain_device(), DType::F32));
    let number =
        || prop_oneof![3 => -2..3, 3 => -200..200, 1 => any::<i32>(), 1 => Just(i32::MIN), 1 => Just(i32::MAX)];
    check(60, ([number(), number(), number(), number()], [0..LENGTH, 0..LENGTH]), |([a, b, c, d], pair)| {
        let plain = |operation: &Operation, [q, kv]: [i32; 2]| {
            operation.1(q.wrapping_mul(a).wrapping_add(b), kv.wrapping_mul(c).wrapping_add(d))
        };
        let mask = Mask::keep(|at| {
            let (left, right) = (at.q * param(a) + param(b), at.kv * param(c) + param(d));
            let holds =
                |(head, own): (usize, &Operation)| at.head.eq(head) & own.0(left, right).le(param(plain(own, pair)));
            OPERATIONS.iter().enumerate().map(holds).reduce(|any, own| any | own).unwrap()
        });
        let attention = target.forced(Attention::new().mask(mask));
        let lse = Array::of(attention.forward_with_lse(zeros.clone(), zeros.clone(), zeros.clone()).1);
        for (head, own) in OPERATIONS.iter().enumerate() {
            for q in 0..LENGTH {
                let expected = (0..LENGTH).filter(|&kv| plain(own, [q, kv]) <= plain(own, pair)).count();
                let seen = lse.part(&[0, head, q as usize])[0].exp().round() as usize;
                prop_assert_eq!(seen, expected, "operation {}, query {}", head, q);
            }
        }
        Ok(())
    });
}
