//! Symbolic derivatives of a score rule.
//!
//! Forward mode takes one pass for each variable. A `select` picks between two derivatives, so a NaN in the branch
//! not taken goes nowhere. With many variables those passes would square a rule's size, so one pass in reverse mode
//! serves them all. There the branch not taken gets a zero, and products are written so that it stays one.
//! A variable inside a sum has a derivative for each index, which only reverse mode can give.

use super::graph::{Binary, Graph, Id, Kind, Leaf, Node, Unary};
use std::{
    collections::HashMap,
    f64::consts::{FRAC_2_SQRT_PI, LOG2_E},
};

/// The most variables that get a forward pass each.
const FEW_VARIABLES: usize = 4;

/// The derivative of `score` to the dot product, or `None` if that is one.
pub(super) fn slope(graph: &mut Graph, score: Option<Id>) -> Option<Id> {
    let variable = graph.add(Node::Leaf(Leaf::Score));
    let slope = Pass::new(graph).forward(score?, variable).unwrap_or_else(|| graph.add(Node::float(0.0)));
    (*graph.node(slope) != Node::float(1.0)).then_some(slope)
}

/// The derivative of `root` to each of the float nodes `variables`, or `None` where that is zero.
pub(super) fn derivatives(graph: &mut Graph, root: Id, variables: &[Id]) -> Vec<Option<Id>> {
    let is_forward = variables.len() <= FEW_VARIABLES && variables.iter().all(|&id| graph.loop_count(id).is_none());
    let mut pass = Pass::new(graph);
    match is_forward {
        true => variables.iter().map(|&variable| pass.forward(root, variable)).collect(),
        false => pass.reverse(root, variables),
    }
}

/// How a node changes with its operands.
enum Local {
    /// By a factor for each. The factors of a *steep* function are infinite in places.
    Smooth { factors: Vec<(Id, Id)>, is_steep: bool },
    /// It is `then` where `when` holds, and else `otherwise`.
    Choice { when: Id, then: Id, otherwise: Id },
}

/// The derivative of the root to a node, in reverse mode.
#[derive(Clone, Copy)]
struct Adjoint {
    value: Id,
    /// It has come through a choice, and so may be a zero that has to stay one.
    is_chosen: bool,
    /// It has come through a steep function, and so may be infinite.
    is_steep: bool,
}

struct Pass<'a> {
    graph: &'a mut Graph,
    one: Id,
}

impl<'a> Pass<'a> {
    fn new(graph: &'a mut Graph) -> Self {
        Self { one: graph.add(Node::float(1.0)), graph }
    }

    fn forward(&mut self, root: Id, variable: Id) -> Option<Id> {
        // A missing entry is zero.
        let mut tangents = HashMap::from([(variable, self.one)]);
        for id in self.varying(root, &[variable]) {
            let tangent = match self.local(id) {
                Some(Local::Smooth { factors, is_steep }) => {
                    let known =
                        factors.into_iter().filter_map(|(operand, factor)| Some((factor, *tangents.get(&operand)?)));
                    let terms: Vec<Id> = known.map(|(factor, tangent)| self.chain(factor, tangent, is_steep)).collect();
                    terms.into_iter().reduce(|sum, term| self.graph.binary(Binary::Add, sum, term))
                }
                Some(Local::Choice { when, then, otherwise }) => {
                    self.either(when, tangents.get(&then).copied(), tangents.get(&otherwise).copied())
                }
                None => None,
            };
            let count = self.terms(id);
            tangents.extend(tangent.map(|tangent| (id, self.summed(count, tangent))));
        }
        tangents.get(&root).copied()
    }

    fn reverse(&mut self, root: Id, variables: &[Id]) -> Vec<Option<Id>> {
        let varying = self.varying(root, variables);
        let mut adjoints = HashMap::from([(root, Adjoint { value: self.one, is_chosen: false, is_steep: false })]);
        for &id in varying.iter().rev() {
            let Some((above, local)) = adjoints.get(&id).copied().zip(self.local(id)) else { continue };
            let count = self.terms(id).or(self.graph.loop_count(id));
            for (operand, share) in self.shares(above, local) {
                // An operand from outside a loop gets a share from every iteration.
                let count = count.filter(|_| self.graph.loop_count(operand).is_none());
                let share = Adjoint { value: self.summed(count, share.value), ..share };
                let sum = adjoints.get(&operand).map_or(share, |earlier| Adjoint {
                    value: self.graph.binary(Binary::Add, earlier.value, share.value),
                    is_chosen: earlier.is_chosen || share.is_chosen,
                    is_steep: earlier.is_steep || share.is_steep,
                });
                adjoints.insert(operand, sum);
            }
        }
        variables.iter().map(|variable| adjoints.get(variable).map(|adjoint| adjoint.value)).collect()
    }

    /// Of a node that is a sum.
    fn terms(&self, id: Id) -> Option<u32> {
        if let Node::Sum(count, _) = *self.graph.node(id) { Some(count) } else { None }
    }

    fn summed(&mut self, count: Option<u32>, term: Id) -> Id {
        count.map_or(term, |count| self.graph.add(Node::Sum(count, term)))
    }

    /// What each operand gets of the adjoint of a node.
    fn shares(&mut self, above: Adjoint, local: Local) -> Vec<(Id, Adjoint)> {
        match local {
            Local::Smooth { factors, is_steep } => {
                let share = |(operand, factor)| {
                    let mut value = self.chain(above.value, factor, above.is_steep);
                    if above.is_chosen && factor != self.one {
                        value = self.zero_or(above.value, value);
                    }
                    (operand, Adjoint { value, is_steep: above.is_steep || is_steep, ..above })
                };
                factors.into_iter().map(share).collect()
            }
            Local::Choice { when, then, otherwise } => {
                let zero = self.constant(0.0);
                let share =
                    |(operand, node)| (operand, Adjoint { value: self.graph.add(node), is_chosen: true, ..above });
                let (taken, left) = (Node::Select(when, above.value, zero), Node::Select(when, zero, above.value));
                [(then, taken), (otherwise, left)].map(share).into()
            }
        }
    }

    /// The float nodes of `root` that have one of `variables`, or such a node, for an operand. Operands come first.
    fn varying(&self, root: Id, variables: &[Id]) -> Vec<Id> {
        let mut varies = vec![false; self.graph.size()];
        variables.iter().for_each(|variable| varies[variable.index()] = true);
        let mut nodes = self.graph.reachable([root]);
        nodes.retain(|&id| {
            let is_varying = self.graph.kind(id) == Kind::Float
                && self.graph.node(id).operands().iter().any(|operand| varies[operand.index()]);
            varies[id.index()] |= is_varying;
            is_varying
        });
        nodes
    }

    /// `None` where a node is flat.
    fn local(&mut self, id: Id) -> Option<Local> {
        Some(match *self.graph.node(id) {
            Node::Unary(op, a) => Local::Smooth {
                factors: vec![(a, self.unary_slope(op, a, id)?)],
                is_steep: matches!(op, Unary::Sqrt | Unary::Ln | Unary::Log2 | Unary::Recip | Unary::Exp),
            },
            Node::Binary(op @ (Binary::Min | Binary::Max | Binary::ClampMin | Binary::ClampMax), a, b) => {
                Local::Choice { when: self.takes_second(op, a, b), then: b, otherwise: a }
            }
            Node::Binary(op, a, b) => {
                let (to_a, to_b) = self.binary_slopes(op, a, b, id);
                Local::Smooth { factors: vec![(a, to_a), (b, to_b)], is_steep: matches!(op, Binary::Div | Binary::Pow) }
            }
            Node::Select(when, then, otherwise) => Local::Choice { when, then, otherwise },
            Node::Sum(_, term) => Local::Smooth { factors: vec![(term, self.one)], is_steep: false },
            _ => return None,
        })
    }

    /// Whether a minimum, a maximum or a clamp has the value of `b`. A tie goes to `a`.
    fn takes_second(&mut self, op: Binary, a: Id, b: Id) -> Id {
        let (low, high) = if matches!(op, Binary::Min | Binary::ClampMax) { (b, a) } else { (a, b) };
        let is_beyond = self.graph.binary(Binary::Lt, low, high);
        if matches!(op, Binary::ClampMin | Binary::ClampMax) {
            return is_beyond;
        }
        let is_number = self.graph.binary(Binary::Eq, a, a);
        let is_nan = self.graph.unary(Unary::Not, is_number);
        self.graph.binary(Binary::Or, is_beyond, is_nan)
    }

    /// The derivative of `result = op(a)` to `a`.
    fn unary_slope(&mut self, op: Unary, a: Id, result: Id) -> Option<Id> {
        Some(match op {
            Unary::Neg => self.constant(-1.0),
            Unary::Abs => {
                let (zero, minus_one) = (self.constant(0.0), self.constant(-1.0));
                let negative = self.graph.binary(Binary::Lt, a, zero);
                let positive = self.graph.binary(Binary::Lt, zero, a);
                let otherwise = self.graph.add(Node::Select(negative, minus_one, zero));
                self.graph.add(Node::Select(positive, self.one, otherwise))
            }
            Unary::Exp => result,
            Unary::Ln => self.graph.unary(Unary::Recip, a),
            Unary::Log2 => {
                let (inverse, factor) = (self.graph.unary(Unary::Recip, a), self.constant(LOG2_E));
                self.times(inverse, factor)
            }
            Unary::Sqrt => {
                let twice = self.graph.binary(Binary::Add, result, result);
                self.graph.unary(Unary::Recip, twice)
            }
            Unary::Tanh => {
                let square = self.times(result, result);
                self.graph.binary(Binary::Sub, self.one, square)
            }
            Unary::Sin => self.graph.unary(Unary::Cos, a),
            Unary::Cos => {
                let sine = self.graph.unary(Unary::Sin, a);
                self.graph.unary(Unary::Neg, sine)
            }
            Unary::Recip => {
                let square = self.times(result, result);
                self.graph.unary(Unary::Neg, square)
            }
            Unary::Atan => {
                let square = self.times(a, a);
                let sum = self.graph.binary(Binary::Add, self.one, square);
                self.graph.unary(Unary::Recip, sum)
            }
            Unary::Erf => {
                let (negated, factor) = (self.graph.unary(Unary::Neg, a), self.constant(FRAC_2_SQRT_PI));
                let exponent = self.times(negated, a);
                let bell = self.graph.unary(Unary::Exp, exponent);
                self.times(factor, bell)
            }
            Unary::Detach | Unary::Floor | Unary::Not | Unary::ToFloat | Unary::ToInt => return None,
        })
    }

    /// The derivatives of `result = op(a, b)` to `a` and to `b`.
    fn binary_slopes(&mut self, op: Binary, a: Id, b: Id, result: Id) -> (Id, Id) {
        match op {
            Binary::Add => (self.one, self.one),
            Binary::Sub => (self.one, self.constant(-1.0)),
            Binary::Mul => (b, a),
            Binary::Div => {
                let inverse = self.graph.unary(Unary::Recip, b);
                let ratio = self.times(result, inverse);
                (inverse, self.graph.unary(Unary::Neg, ratio))
            }
            Binary::Pow => self.power_slopes(a, b, result),
            _ => unreachable!("{op:?} is no smooth function of floats"),
        }
    }

    /// Both partial derivatives of a power. Each is 0 where its formula gives 0 times infinity.
    fn power_slopes(&mut self, base: Id, exponent: Id, result: Id) -> (Id, Id) {
        let lower = self.graph.binary(Binary::Sub, exponent, self.one);
        let power = self.graph.binary(Binary::Pow, base, lower);
        let log = self.graph.unary(Unary::Ln, base);
        (self.zero_or_times(exponent, power), self.zero_or_times(result, log))
    }

    /// The chain rule. A steep function's slope may be infinite just where its argument stands still, as in
    /// `x.max(0).sqrt()`, or in `(x * distance).sqrt()` on the diagonal.
    fn chain(&mut self, outer: Id, inner: Id, is_steep: bool) -> Id {
        match is_steep && !matches!(*self.graph.node(inner), Node::Float(bits) if f64::from_bits(bits) != 0.0) {
            true => self.zero_or_times(inner, outer),
            false => self.times(outer, inner),
        }
    }

    /// A product that is zero where `factor` is, whatever `other` is there.
    fn zero_or_times(&mut self, factor: Id, other: Id) -> Id {
        let product = self.times(factor, other);
        self.zero_or(factor, product)
    }

    /// Zero where `factor` is, and else `product`.
    fn zero_or(&mut self, factor: Id, product: Id) -> Id {
        let zero = self.constant(0.0);
        let vanishes = self.graph.binary(Binary::Eq, factor, zero);
        self.graph.add(Node::Select(vanishes, zero, product))
    }

    fn either(&mut self, when: Id, a: Option<Id>, b: Option<Id>) -> Option<Id> {
        if a == b {
            return a;
        }
        let zero = self.constant(0.0);
        Some(self.graph.add(Node::Select(when, a.unwrap_or(zero), b.unwrap_or(zero))))
    }

    fn times(&mut self, a: Id, b: Id) -> Id {
        match (a == self.one, b == self.one) {
            (true, _) => b,
            (_, true) => a,
            _ => self.graph.binary(Binary::Mul, a, b),
        }
    }

    fn constant(&mut self, value: f64) -> Id {
        self.graph.add(Node::float(value))
    }
}
