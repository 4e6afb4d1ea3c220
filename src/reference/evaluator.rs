//! Evaluating a rule on whole tensors, whose axes are batch entries, heads, queries and keys.

use crate::rule::Program;
use burn::{
    backend::{
        Dispatch, TensorMetadata,
        ops::{BoolTensorOps, FloatTensorOps, IntTensorOps},
    },
    tensor::{Bool, DType, Device, Int, Shape, Tensor, kind::Basic},
};
use burn_flash_attention_kernels::{
    Band,
    rule::{Binary, Id, Leaf, Node, Part, Unary},
};
use std::{collections::HashMap, f64::consts::LOG2_E, ops::Range};

type Ints = Tensor<4, Int>;
type Bools = Tensor<4, Bool>;

/// A node's values. An axis that it does not vary along has size 1.
#[derive(Clone)]
pub(super) enum Values {
    Int(Ints),
    Float(Tensor<4>),
    Bool(Bools),
}

/// Where the first batch entry lies among the sequences of a call.
#[derive(Clone, Copy, Default)]
pub(super) struct Origin {
    pub sequence: usize,
    pub query: usize,
    pub key: usize,
}

pub(crate) struct Evaluator<'a> {
    pub(super) program: &'a Program,
    shape: [usize; 4],
    queries: Range<usize>,
    /// If they are given, they stand in for `queries`.
    pub(super) chosen_queries: Option<Tensor<1, Int>>,
    pub(super) origin: Origin,
    real: DType,
    device: &'a Device,
    /// The scaled dot products.
    pub(super) scores: Option<Tensor<4>>,
    pub(super) known: HashMap<Id, Values>,
}

impl<'a> Evaluator<'a> {
    /// For the rows `queries` of scores of `shape`.
    pub fn new(
        program: &'a Program,
        shape: [usize; 4],
        queries: Range<usize>,
        real: DType,
        device: &'a Device,
    ) -> Self {
        let (origin, known) = Default::default();
        Self { program, shape, queries, chosen_queries: None, origin, real, device, scores: None, known }
    }

    pub fn condition(&mut self, id: Id) -> Bools {
        match self.evaluate(id) {
            Values::Bool(values) => values,
            _ => unreachable!("the rule's types are checked as it is recorded"),
        }
    }

    pub fn float(&mut self, id: Id) -> Tensor<4> {
        match self.evaluate(id) {
            Values::Float(values) => values,
            _ => unreachable!("the rule's types are checked as it is recorded"),
        }
    }

    fn int(&mut self, id: Id) -> Ints {
        match self.evaluate(id) {
            Values::Int(values) => values,
            _ => unreachable!("the rule's types are checked as it is recorded"),
        }
    }

    /// Whether a key lies before the integer `limit`.
    pub fn before(&mut self, limit: Id) -> Bools {
        let (keys, limit) = aligned(self.position(Leaf::Key), self.int(limit));
        keys.lower(limit)
    }

    /// Whether a minimum, a maximum or a clamp of two floats has the value of `b`.
    pub(super) fn takes_second(&mut self, op: Binary, a: Id, b: Id) -> Bools {
        takes_second(op, aligned(self.float(a), self.float(b)))
    }

    pub fn in_band(&self, band: Band) -> Bools {
        let diagonal = self.position(Leaf::Key) - self.position(Leaf::Query);
        let (lowest, highest) = band.bounds(self.shape[2], self.shape[3]);
        diagonal.clone().greater_equal_elem(lowest).bool_and(diagonal.lower_equal_elem(highest))
    }

    fn evaluate(&mut self, root: Id) -> Values {
        if !self.known.contains_key(&root) {
            for id in self.program.rule.graph.reachable([root]) {
                if !self.known.contains_key(&id) {
                    let values = self.compute(id);
                    self.known.insert(id, values);
                }
            }
        }
        self.known[&root].clone()
    }

    pub(super) fn compute(&mut self, id: Id) -> Values {
        let program = self.program;
        let float = |value: f64| Values::Float(Tensor::full([1; 4], value, (self.device, self.real)));
        match *program.rule.graph.node(id) {
            Node::Leaf(Leaf::Score) => Values::Float(self.scores.clone().expect("only a score rule reads the score")),
            Node::Leaf(leaf) => Values::Int(self.position(leaf)),
            Node::Int(value) => Values::Int(self.constant(value)),
            Node::IntParam(slot) => Values::Int(self.constant(program.params.ints[slot])),
            Node::Float(bits) => float(f64::from_bits(bits)),
            Node::FloatParam(slot) => float(program.params.floats[slot]),
            Node::Bool(value) => Values::Bool(Bools::full([1; 4], value, self.device)),
            Node::Load { capture, part, ref indices } => self.load(capture, part, indices),
            Node::Sum(..) => unreachable!("sums have been unrolled"),
            Node::Unary(op, a) => unary(op, self.evaluate(a), self.real),
            Node::Binary(op, a, b) => match (self.evaluate(a), self.evaluate(b)) {
                (Values::Int(a), Values::Int(b)) => int_binary(op, aligned(a, b)),
                (Values::Float(a), Values::Float(b)) => float_binary(op, aligned(a, b)),
                (Values::Bool(a), Values::Bool(b)) => bool_binary(op, aligned(a, b)),
                _ => unreachable!("the rule's types are checked as it is recorded"),
            },
            Node::Select(when, a, b) => match (self.condition(when), self.evaluate(a), self.evaluate(b)) {
                (when, Values::Int(a), Values::Int(b)) => Values::Int(select(when, a, b)),
                (when, Values::Float(a), Values::Float(b)) => Values::Float(select(when, a, b)),
                (when, Values::Bool(a), Values::Bool(b)) => {
                    Values::Bool(select(when, a.int(), b.int()).not_equal_elem(0))
                }
                _ => unreachable!("the rule's types are checked as it is recorded"),
            },
        }
    }

    fn constant(&self, value: i32) -> Ints {
        Ints::full([1; 4], value, (self.device, DType::I32))
    }

    fn position(&self, leaf: Leaf) -> Ints {
        let along = |axis: usize, range: Range<usize>| {
            let shape: [usize; 4] = std::array::from_fn(|other| if other == axis { range.len() } else { 1 });
            Tensor::<1, Int>::arange(range.start as i64..range.end as i64, (self.device, DType::I32)).reshape(shape)
        };
        match leaf {
            Leaf::Batch => along(0, self.origin.sequence..self.origin.sequence + self.shape[0]),
            Leaf::FirstQuery => self.constant(self.origin.query as i32),
            Leaf::FirstKey => self.constant(self.origin.key as i32),
            Leaf::Head => along(1, 0..self.shape[1]),
            Leaf::Query => match &self.chosen_queries {
                Some(chosen) => chosen.clone().reshape([1, 1, chosen.dims()[0], 1]),
                None => along(2, self.queries.clone()),
            },
            Leaf::Key => along(3, 0..self.shape[3]),
            Leaf::Offset => self.constant(self.shape[3] as i32 - self.shape[2] as i32),
            Leaf::Distance => self.position(Leaf::Query) + self.position(Leaf::Offset) - self.position(Leaf::Key),
            Leaf::Score | Leaf::Index(_) => unreachable!("{leaf:?} is no position"),
        }
    }

    fn load(&mut self, capture: usize, part: Part, indices: &[Id]) -> Values {
        let tensor = self.program.captures[capture].tensor.clone();
        let shape = tensor.shape();
        let mut offsets = self.constant(0);
        for (&index, &size) in indices.iter().zip(shape.iter()) {
            offsets = offsets * size as i32 + self.int(index).clamp(0, size as i32 - 1);
        }
        let (places, flat) = (offsets.dims(), Shape::new([shape.num_elements()]));
        let offsets: Tensor<1, Int> = offsets.flatten(0, 3);
        match part {
            Part::Float => {
                let elements = Tensor::<1>::from_dispatch(Dispatch::float_reshape(tensor, flat)).cast(self.real);
                Values::Float(elements.select(0, offsets).reshape(places))
            }
            Part::Bool => {
                let elements = Tensor::<1, Bool>::from_dispatch(Dispatch::bool_reshape(tensor, flat)).int();
                Values::Bool(elements.select(0, offsets).reshape(places).not_equal_elem(0))
            }
            _ => {
                let elements = Tensor::<1, Int>::from_dispatch(Dispatch::int_reshape(tensor, flat));
                Values::Int(narrow(elements.select(0, offsets).reshape(places), part))
            }
        }
    }
}

fn narrow(values: Ints, part: Part) -> Ints {
    let dtype = values.dtype();
    let narrowed = match part {
        Part::HighBits if dtype.size() == 8 => values.cast(DType::I64).bitwise_right_shift_scalar(32),
        Part::HighBits => values.zeros_like(),
        Part::Int if dtype == DType::I64 => values.clamp(i32::MIN, i32::MAX),
        Part::Int if matches!(dtype, DType::U32 | DType::U64) => values.clamp_max(i32::MAX),
        _ => values,
    };
    narrowed.cast(DType::I32)
}

/// Not all of Burn's operations broadcast.
pub(super) fn aligned<A: Basic, B: Basic>(a: Tensor<4, A>, b: Tensor<4, B>) -> (Tensor<4, A>, Tensor<4, B>) {
    let shape: [usize; 4] = std::array::from_fn(|axis| a.dims()[axis].max(b.dims()[axis]));
    (a.expand(shape), b.expand(shape))
}

fn select<K: Basic>(when: Bools, a: Tensor<4, K>, b: Tensor<4, K>) -> Tensor<4, K> {
    let (a, b) = aligned(a, b);
    let (when, a) = aligned(when, a);
    b.expand(a.dims()).mask_where(when, a)
}

fn unary(op: Unary, a: Values, real: DType) -> Values {
    match (op, a) {
        (Unary::ToFloat, Values::Int(a)) => Values::Float(a.cast(burn::tensor::FloatDType::from(real))),
        (Unary::ToInt, Values::Bool(a)) => Values::Int(a.int().cast(DType::I32)),
        (Unary::ToInt, Values::Float(a)) => Values::Int(float_to_int(a)),
        (_, Values::Bool(a)) => Values::Bool(a.bool_not()),
        (Unary::Neg, Values::Int(a)) => Values::Int(a.neg()),
        (Unary::Abs, Values::Int(a)) => Values::Int(a.abs()),
        (_, Values::Int(a)) => Values::Int(a.bitwise_not()),
        (_, Values::Float(a)) => Values::Float(match op {
            Unary::Neg => a.neg(),
            Unary::Abs => a.abs(),
            Unary::Exp => a.exp(),
            Unary::Ln => a.log(),
            Unary::Log2 => log2(a),
            Unary::Sqrt => a.sqrt(),
            Unary::Tanh => a.tanh(),
            Unary::Sin => a.sin(),
            Unary::Cos => a.cos(),
            Unary::Floor => a.floor().without_autodiff(),
            Unary::Recip => a.recip(),
            Unary::Atan => a.atan(),
            Unary::Erf => a.erf(),
            Unary::Detach => a.without_autodiff(),
            Unary::Not | Unary::ToFloat | Unary::ToInt => unreachable!("{op:?} does not keep a float"),
        }),
    }
}

/// Burn has none. As in the kernels, taking out the nearest power of two makes it exact at those.
fn log2(a: Tensor<4>) -> Tensor<4> {
    let whole = (a.clone().without_autodiff().log() * LOG2_E).round().clamp(-30.0, 30.0);
    (a / whole.full_like(2.0).powf(whole.clone())).log() * LOG2_E + whole
}

fn float_to_int(a: Tensor<4>) -> Ints {
    let limit = -f64::from(i32::MIN);
    let inside =
        a.clone().mask_fill(a.clone().abs().lower_elem(limit).bool_not(), 0.0).cast(burn::tensor::IntDType::I32);
    inside.mask_fill(a.clone().greater_equal_elem(limit), i32::MAX).mask_fill(a.lower_equal_elem(-limit), i32::MIN)
}

fn int_binary(op: Binary, (a, b): (Ints, Ints)) -> Values {
    let (by_zero, by_minus_one) = (|| b.clone().equal_elem(0), || b.clone().equal_elem(-1));
    // These two divisors can trap.
    let divisor = || b.clone().mask_fill(by_zero().bool_or(by_minus_one()), 1);
    Values::Int(match op {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        Binary::Div => (a.clone() / divisor()).mask_where(by_minus_one(), a.neg()).mask_fill(by_zero(), 0),
        Binary::Rem => a.clone() - a / divisor() * divisor(),
        Binary::Min => a.min_pair(b),
        Binary::Max => a.max_pair(b),
        Binary::And => a.bitwise_and(b),
        Binary::Or => a.bitwise_or(b),
        Binary::Xor => a.bitwise_xor(b),
        Binary::Shl => a.bitwise_left_shift(b.bitwise_and_scalar(31)),
        Binary::Shr => a.bitwise_right_shift(b.bitwise_and_scalar(31)),
        Binary::ShrUnsigned => {
            let bits = b.bitwise_and_scalar(31);
            let shifted_in = a.full_like(i32::MIN).bitwise_right_shift(bits.clone()).bitwise_left_shift_scalar(1);
            a.bitwise_right_shift(bits).bitwise_and(shifted_in.bitwise_not())
        }
        Binary::Lt => return Values::Bool(a.lower(b)),
        Binary::Le => return Values::Bool(a.lower_equal(b)),
        Binary::Eq => return Values::Bool(a.equal(b)),
        Binary::Pow | Binary::ClampMin | Binary::ClampMax => unreachable!("integers have no {op:?}"),
    })
}

fn float_binary(op: Binary, (a, b): (Tensor<4>, Tensor<4>)) -> Values {
    Values::Float(match op {
        Binary::Add => a + b,
        // In a fused kernel, CubeCL would take `x - x` for zero, and would not round a product before it is added to.
        Binary::Sub => a + b.neg(),
        Binary::Mul => a * b * 1.0,
        Binary::Div => a / b,
        Binary::Min | Binary::Max | Binary::ClampMin | Binary::ClampMax => {
            select(takes_second(op, (a.clone(), b.clone())), b, a)
        }
        Binary::Pow => a.powf(b),
        Binary::Lt => return Values::Bool(a.lower(b)),
        Binary::Le => return Values::Bool(a.lower_equal(b)),
        Binary::Eq => return Values::Bool(a.equal(b)),
        _ => unreachable!("floats have no {op:?}"),
    })
}

/// A tie goes to `a`.
fn takes_second(op: Binary, (a, b): (Tensor<4>, Tensor<4>)) -> Bools {
    match op {
        Binary::Min => b.lower(a.clone()).bool_or(a.is_nan()),
        Binary::Max => a.clone().lower(b).bool_or(a.is_nan()),
        Binary::ClampMin => a.lower(b),
        _ => b.lower(a),
    }
}

fn bool_binary(op: Binary, (a, b): (Bools, Bools)) -> Values {
    Values::Bool(match op {
        Binary::And => a.bool_and(b),
        Binary::Or => a.bool_or(b),
        _ => a.bool_xor(b),
    })
}
