//! Random formulas, each with two readings: as a rule of the crate, and in plain Rust.

use crate::harness::{At, Reader};
use burn::tensor::Int as IntKind;
use burn_flash_attention::{
    param,
    rule::{BoolExpr, FloatExpr, IntExpr, Lookup, Position},
    select,
};
use rand::{RngExt, rngs::StdRng, seq::IndexedRandom};
use std::fmt;

/// How many learned tables there are to read.
pub const LEARNED: usize = 2;

/// At a tie, finite differences would mix the slopes of the two operands.
const TIE_BREAKER: f32 = 0.003;

pub struct Traced<'a> {
    pub at: Position,
    pub ids: &'a Lookup<IntKind>,
    pub tables: &'a [Lookup],
}

pub struct Plain<'a> {
    pub at: At,
    pub ids: &'a [i32],
}

/// A name, and the two readings of a function of two operands.
pub struct Operation<Expr, Value, ExprResult = Expr, Result = Value>(
    &'static str,
    fn(Expr, Expr) -> ExprResult,
    fn(Value, Value) -> Result,
);

impl<A, B, C, D> fmt::Debug for Operation<A, B, C, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

static INT_OPERATIONS: [Operation<IntExpr, i32>; 10] = [
    Operation("add", |a, b| a + b, i32::wrapping_add),
    Operation("sub", |a, b| a - b, i32::wrapping_sub),
    Operation("gap", |a, b| (a - b).abs(), |a, b| a.wrapping_sub(b).wrapping_abs()),
    Operation("mul", |a, b| a * b, i32::wrapping_mul),
    Operation("div", |a, b| a / b, |a, b| if b == 0 { 0 } else { a.wrapping_div(b) }),
    Operation("rem", |a, b| a % b, |a, b| if b == 0 { 0 } else { a.wrapping_rem(b) }),
    Operation("min", |a, b| a.min(b), i32::min),
    Operation("max", |a, b| a.max(b), i32::max),
    Operation("and", |a, b| a & b, |a, b| a & b),
    Operation("shr", |a, b| a >> (b & 7), |a, b| a >> (b & 7)),
];

static COMPARISONS: [Operation<IntExpr, i32, BoolExpr, bool>; 4] = [
    Operation("lt", |a, b| a.lt(b), |a, b| a < b),
    Operation("ge", |a, b| a.ge(b), |a, b| a >= b),
    Operation("ne", |a, b| a.ne(b), |a, b| a != b),
    Operation("same_block", |a, b| (a / 70).eq(b / 70), |a, b| a / 70 == b / 70),
];

static LOGIC: [Operation<BoolExpr, bool>; 4] = [
    Operation("and", |a, b| a & b, |a, b| a && b),
    Operation("or", |a, b| a | b, |a, b| a || b),
    Operation("xor", |a, b| a ^ b, |a, b| a != b),
    Operation("implies", |a, b| !a | b, |a, b| !a || b),
];

/// All are finite everywhere, and keep values of order one at about that order.
static FLOAT_OPERATIONS: [Operation<FloatExpr, f64>; 10] = [
    Operation("add", |a, b| a + b, |a, b| a + b),
    Operation("sub", |a, b| a - b, |a, b| a - b),
    Operation("mul", |a, b| a * b * 0.5, |a, b| a * b * 0.5),
    Operation("div", |a, b| a / (b * b + 1.0), |a, b| a / (b * b + 1.0)),
    Operation("max", |a, b| a.max(b + 0.01), |a, b| a.max(b + 0.01)),
    Operation("tanh", |a, b| a.tanh() * b, |a, b| a.tanh() * b),
    Operation("wave", |a, b| a.sin() - b.cos(), |a, b| a.sin() - b.cos()),
    Operation("bell", |a, b| a * (-b * b).exp(), |a, b| a * (-b * b).exp()),
    Operation("log", |a, b| (a * a + 1.0).ln() + b, |a, b| (a * a + 1.0).ln() + b),
    Operation("norm", |a, b| (a * a + b * b + 0.5).sqrt(), |a, b| (a * a + b * b + 0.5).sqrt()),
];

static BOUNDS: [Operation<FloatExpr, f64>; 4] = [
    Operation("at_least", |a, b| a.max(b), f64::max),
    Operation("at_most", |a, b| a.min(b), f64::min),
    Operation("raises", |a, b| b.max(a), f64::max),
    Operation("lowers", |a, b| b.min(a), f64::min),
];

/// In `f32`, where a rule must give Rust's very bits. Any of them can give NaN or an infinity.
static WILD_OPERATIONS: [Operation<FloatExpr, f32>; 9] = [
    Operation("add", |a, b| a + b, |a, b| a + b),
    Operation("sub", |a, b| a - b, |a, b| a - b),
    Operation("mul", |a, b| a * b, |a, b| a * b),
    Operation("div", |a, b| a / b, |a, b| a / b),
    Operation("tenths", |a, b| a * 0.1 - b * 0.1, |a, b| a * 0.1 - b * 0.1),
    Operation("min", |a, b| a.min(b), f32::min),
    Operation("max", |a, b| a.max(b), f32::max),
    Operation("clamp", |a, b| a.clamp(-2.5, 40.0) + b, |a, b| a.clamp(-2.5, 40.0) + b),
    Operation("root", |a, b| a.sqrt() - b.floor(), |a, b| a.sqrt() - b.floor()),
];

static WILD_COMPARISONS: [Operation<FloatExpr, f32, BoolExpr, bool>; 4] = [
    Operation("lt", |a, b| a.lt(b), |a, b| a < b),
    Operation("ge", |a, b| a.ge(b), |a, b| a >= b),
    Operation("ne", |a, b| a.ne(b), |a, b| a != b),
    Operation("same_int", |a, b| a.int().eq(b.int()), |a, b| a as i32 == b as i32),
];

const WILD_VALUES: [f32; 8] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 0.0, 0.1, -7.0, 30.0, 3e38];

pub trait Draw: Sized {
    fn draw(rng: &mut StdRng, depth: u32) -> Self;

    fn pair(rng: &mut StdRng, depth: u32) -> Box<[Self; 2]> {
        Box::new([(); 2].map(|()| Self::draw(rng, depth.saturating_sub(1))))
    }
}

#[derive(Debug)]
pub enum Int {
    /// Of the batch entry, head, query, key, distance and position.
    Place(usize),
    Literal(i32),
    Param(i32),
    Id(Box<Int>),
    Apply(&'static Operation<IntExpr, i32>, Box<[Int; 2]>),
}

impl Draw for Int {
    fn draw(rng: &mut StdRng, depth: u32) -> Self {
        match rng.random_range(0..if depth == 0 { 6 } else { 11 }) {
            0 => Self::Place(rng.random_range(0..2)),
            1..=3 => Self::Place(rng.random_range(2..6)),
            4 => Self::Literal(rng.random_range(-20..100)),
            5 => Self::Param(rng.random_range(-2..70)),
            6 => Self::Id(Box::new(Self::draw(rng, depth - 1))),
            _ => Self::Apply(INT_OPERATIONS.choose(rng).unwrap(), Self::pair(rng, depth)),
        }
    }
}

impl Int {
    fn trace(&self, with: &Traced<'_>) -> IntExpr {
        match self {
            Self::Place(axis) => {
                [with.at.batch, with.at.head, with.at.q, with.at.kv, with.at.distance, with.at.position][*axis]
            }
            Self::Literal(value) => (*value).into(),
            Self::Param(value) => param(*value),
            Self::Id(index) => with.ids.at(index.trace(with)),
            Self::Apply(operation, of) => operation.1(of[0].trace(with), of[1].trace(with)),
        }
    }

    fn value(&self, with: &Plain<'_>) -> i32 {
        match self {
            Self::Place(axis) => {
                [with.at.batch, with.at.head, with.at.q, with.at.kv, with.at.distance, with.at.position][*axis]
            }
            Self::Literal(value) | Self::Param(value) => *value,
            Self::Id(index) => with.ids[index.value(with).clamp(0, with.ids.len() as i32 - 1) as usize],
            Self::Apply(operation, of) => operation.2(of[0].value(with), of[1].value(with)),
        }
    }
}

/// A float that does not depend on the score.
#[derive(Debug)]
pub enum Wild {
    FromInt(Int),
    Literal(f32),
    Param(f32),
    Apply(&'static Operation<FloatExpr, f32>, Box<[Wild; 2]>),
}

impl Draw for Wild {
    fn draw(rng: &mut StdRng, depth: u32) -> Self {
        match rng.random_range(0..if depth == 0 { 5 } else { 12 }) {
            0..=2 => Self::FromInt(Int::draw(rng, 0)),
            3 => Self::Literal(*WILD_VALUES.choose(rng).unwrap()),
            4 => Self::Param(*WILD_VALUES.choose(rng).unwrap()),
            _ => Self::Apply(WILD_OPERATIONS.choose(rng).unwrap(), Self::pair(rng, depth)),
        }
    }
}

impl Wild {
    fn trace(&self, with: &Traced<'_>) -> FloatExpr {
        match self {
            Self::FromInt(int) => int.trace(with).float(),
            Self::Literal(value) => (*value).into(),
            Self::Param(value) => param(*value),
            Self::Apply(operation, of) => operation.1(of[0].trace(with), of[1].trace(with)),
        }
    }

    fn value(&self, with: &Plain<'_>) -> f32 {
        match self {
            Self::FromInt(int) => int.value(with) as f32,
            Self::Literal(value) | Self::Param(value) => *value,
            Self::Apply(operation, of) => operation.2(of[0].value(with), of[1].value(with)),
        }
    }
}

#[derive(Debug)]
pub enum Condition {
    CompareFloats(&'static Operation<FloatExpr, f32, BoolExpr, bool>, Box<[Wild; 2]>),
    Compare(&'static Operation<IntExpr, i32, BoolExpr, bool>, Box<[Int; 2]>),
    Join(&'static Operation<BoolExpr, bool>, Box<[Condition; 2]>),
}

impl Draw for Condition {
    fn draw(rng: &mut StdRng, depth: u32) -> Self {
        match depth > 1 && rng.random_bool(0.6) {
            true => Self::Join(LOGIC.choose(rng).unwrap(), Self::pair(rng, depth)),
            false if rng.random_bool(0.4) => {
                Self::CompareFloats(WILD_COMPARISONS.choose(rng).unwrap(), Wild::pair(rng, 3))
            }
            false => Self::Compare(COMPARISONS.choose(rng).unwrap(), Int::pair(rng, 3)),
        }
    }
}

impl Condition {
    pub fn trace(&self, with: &Traced<'_>) -> BoolExpr {
        match self {
            Self::CompareFloats(operation, of) => operation.1(of[0].trace(with), of[1].trace(with)),
            Self::Compare(operation, of) => operation.1(of[0].trace(with), of[1].trace(with)),
            Self::Join(operation, of) => operation.1(of[0].trace(with), of[1].trace(with)),
        }
    }

    pub fn value(&self, with: &Plain<'_>) -> bool {
        match self {
            Self::CompareFloats(operation, of) => operation.2(of[0].value(with), of[1].value(with)),
            Self::Compare(operation, of) => operation.2(of[0].value(with), of[1].value(with)),
            Self::Join(operation, of) => operation.2(of[0].value(with), of[1].value(with)),
        }
    }
}

#[derive(Debug)]
pub enum Float {
    Score,
    Param(f32),
    /// Between -2 and 2.
    FromInt(Int),
    Learned(usize, Box<[Int; 2]>),
    Select(Condition, Box<[Float; 2]>),
    /// By a bound that is NaN, or else about -1.3 to 1.3.
    Bounded(&'static Operation<FloatExpr, f64>, Box<Float>, Wild),
    Apply(&'static Operation<FloatExpr, f64>, Box<[Float; 2]>),
}

impl Draw for Float {
    fn draw(rng: &mut StdRng, depth: u32) -> Self {
        match rng.random_range(0..if depth == 0 { 7 } else { 16 }) {
            0..=1 => Self::Score,
            2 => Self::Param(rng.random_range(-2.0..2.0)),
            3 => Self::FromInt(Int::draw(rng, 1)),
            4..=6 => Self::Learned(rng.random_range(0..LEARNED), Int::pair(rng, 2)),
            7 => Self::Select(Condition::draw(rng, 1), Self::pair(rng, depth)),
            8..=9 => {
                Self::Bounded(BOUNDS.choose(rng).unwrap(), Box::new(Self::draw(rng, depth - 1)), Wild::draw(rng, 2))
            }
            _ => Self::Apply(FLOAT_OPERATIONS.choose(rng).unwrap(), Self::pair(rng, depth)),
        }
    }
}

impl Float {
    /// A formula that reads the score.
    pub fn draw_score(rng: &mut StdRng) -> Self {
        let mut operands = Box::new([Self::Score, Self::draw(rng, 2)]);
        operands.rotate_left(rng.random_range(0..2));
        Self::Apply(FLOAT_OPERATIONS.choose(rng).unwrap(), operands)
    }

    pub fn trace(&self, score: FloatExpr, with: &Traced<'_>) -> FloatExpr {
        match self {
            Self::Score => score,
            Self::Param(value) => param(*value),
            Self::FromInt(int) => (int.trace(with) % 128).float() / 64.0,
            Self::Learned(table, at) => with.tables[*table].at(at.each_ref().map(|index| index.trace(with))),
            Self::Select(when, of) => select(when.trace(with), of[0].trace(score, with), of[1].trace(score, with)),
            Self::Bounded(operation, of, bound) => {
                operation.1(of.trace(score, with), bound.trace(with).clamp(-1.3, 1.3) + TIE_BREAKER)
            }
            Self::Apply(operation, of) => operation.1(of[0].trace(score, with), of[1].trace(score, with)),
        }
    }

    pub fn value(&self, score: f64, read: &Reader<'_>, with: &Plain<'_>) -> f64 {
        match self {
            Self::Score => score,
            Self::Param(value) => f64::from(*value),
            Self::FromInt(int) => f64::from(int.value(with) % 128) / 64.0,
            Self::Learned(table, at) => read.at(*table, &at.each_ref().map(|index| index.value(with))),
            Self::Select(when, of) => of[usize::from(!when.value(with))].value(score, read, with),
            Self::Bounded(operation, of, bound) => {
                operation.2(of.value(score, read, with), (bound.value(with).clamp(-1.3, 1.3) + TIE_BREAKER).into())
            }
            Self::Apply(operation, of) => operation.2(of[0].value(score, read, with), of[1].value(score, read, with)),
        }
    }
}
