//! Symbolic derivatives of a score rule.
//!
//! They are taken in forward mode, once for each variable. A `select` then picks between two
//! derivatives, so a NaN in the branch not taken goes nowhere; reverse mode would multiply it by 0.

use super::{Binary, Graph, Id, Kind, Leaf, Node, Unary};
use std::collections::HashMap;

/// The derivative of `score` to the dot product, or `None` if that is one.
pub(super) fn slope(graph: &mut Graph, score: Option<Id>) -> Option<Id> {
    let variable = graph.add(Node::Leaf(Leaf::Score));
    let slope = derivative(graph, score?, variable).unwrap_or_else(|| graph.add(Node::float(0.0)));
    (*graph.node(slope) != Node::float(1.0)).then_some(slope)
}

/// The derivative of `root` to the float node `variable`, or `None` if that is zero.
pub(super) fn derivative(graph: &mut Graph, root: Id, variable: Id) -> Option<Id> {
    let one = graph.add(Node::float(1.0));
    let mut pass = Pass { tangents: HashMap::from([(variable, one)]), one, graph };
    for id in pass.graph.reachable([root]) {
        if id != variable
            && pass.graph.kind(id) == Kind::Float
            && let Some(tangent) = pass.tangent_of(id)
        {
            pass.tangents.insert(id, tangent);
        }
    }
    pass.tangents.get(&root).copied()
}

struct Pass<'a> {
    graph: &'a mut Graph,
    /// A missing entry is zero.
    tangents: HashMap<Id, Id>,
    one: Id,
}

impl Pass<'_> {
    fn tangent_of(&mut self, id: Id) -> Option<Id> {
        match *self.graph.node(id) {
            Node::Unary(op, a) => {
                let inner = self.tangent(a)?;
                let outer = self.unary_slope(op, a, id)?;
                Some(self.chain(outer, inner, matches!(op, Unary::Sqrt | Unary::Ln | Unary::Recip | Unary::Exp)))
            }
            Node::Binary(op, a, b) => self.binary_tangent(op, a, b, id),
            Node::Select(when, a, b) => self.either(when, a, b),
            _ => None,
        }
    }

    fn tangent(&self, id: Id) -> Option<Id> {
        self.tangents.get(&id).copied()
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
            Unary::Floor | Unary::Not | Unary::ToFloat | Unary::ToInt => return None,
        })
    }

    fn binary_tangent(&mut self, op: Binary, a: Id, b: Id, result: Id) -> Option<Id> {
        let (to_a, to_b) = match op {
            _ if self.tangent(a).is_none() && self.tangent(b).is_none() => return None,
            Binary::Add => (self.one, self.one),
            Binary::Sub => (self.one, self.constant(-1.0)),
            Binary::Mul => (b, a),
            Binary::Div => {
                let inverse = self.graph.unary(Unary::Recip, b);
                let ratio = self.times(result, inverse);
                (inverse, self.graph.unary(Unary::Neg, ratio))
            }
            Binary::Pow => self.power_slopes(a, b, result),
            Binary::Min | Binary::Max => {
                let (low, high) = if op == Binary::Min { (a, b) } else { (b, a) };
                let takes_a = self.graph.binary(Binary::Le, low, high);
                return self.either(takes_a, a, b);
            }
            _ => unreachable!("{op:?} does not give a float"),
        };
        let is_steep = matches!(op, Binary::Div | Binary::Pow);
        let from_a = self.tangent(a).map(|tangent| self.chain(to_a, tangent, is_steep));
        let from_b = self.tangent(b).map(|tangent| self.chain(to_b, tangent, is_steep));
        match (from_a, from_b) {
            (Some(x), Some(y)) => Some(self.graph.binary(Binary::Add, x, y)),
            (x, y) => x.or(y),
        }
    }

    /// Both partial derivatives of a power. Each is 0 where its formula gives 0 times infinity.
    fn power_slopes(&mut self, base: Id, exponent: Id, result: Id) -> (Id, Id) {
        let lower = self.graph.binary(Binary::Sub, exponent, self.one);
        let power = self.graph.binary(Binary::Pow, base, lower);
        let log = self.graph.unary(Unary::Ln, base);
        (self.zero_or_times(exponent, power), self.zero_or_times(result, log))
    }

    /// The chain rule. A steep function's slope may be infinite just where a choice has made its
    /// argument a constant, as in `x.max(0).sqrt()`.
    fn chain(&mut self, outer: Id, inner: Id, is_steep: bool) -> Id {
        let is_choice = |id: &Id| matches!(self.graph.node(*id), Node::Select(..));
        match is_steep && self.graph.reachable([inner]).iter().any(is_choice) {
            true => self.zero_or_times(inner, outer),
            false => self.times(outer, inner),
        }
    }

    /// A product that is zero where `factor` is, whatever `other` is there.
    fn zero_or_times(&mut self, factor: Id, other: Id) -> Id {
        let zero = self.constant(0.0);
        let vanishes = self.graph.binary(Binary::Eq, factor, zero);
        let product = self.times(factor, other);
        self.graph.add(Node::Select(vanishes, zero, product))
    }

    fn either(&mut self, when: Id, a: Id, b: Id) -> Option<Id> {
        let (a, b) = (self.tangent(a), self.tangent(b));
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
