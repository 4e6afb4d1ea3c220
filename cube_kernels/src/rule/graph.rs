//! Scalar expressions, stored as a list in which operands come first and nothing stands twice.

use std::{
    collections::HashMap,
    fmt,
    hash::{Hash, Hasher},
    ops::BitOr,
};

/// A node of a [`Graph`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(u32);

impl Id {
    /// The node's place in its graph.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// The type of a node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    /// `i32`, wrapping.
    Int,
    /// The float type of the kernel.
    Float,
    /// `bool`.
    Bool,
}

/// A value that the kernel supplies.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Leaf {
    /// The scaled dot product.
    Score,
    /// The sequence's number.
    Batch,
    /// The query head.
    Head,
    /// The query's row.
    Query,
    /// The key's row.
    Key,
    /// The number of keys less the number of queries.
    Offset,
    /// `Query + Offset - Key`.
    Distance,
    /// The row of q at which the sequence starts.
    FirstQuery,
    /// The row of k at which the sequence starts.
    FirstKey,
    /// The index of a [`Node::Sum`] of so many terms.
    Index(u32),
}

/// How a stored element becomes a rule's scalar.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Part {
    /// A float.
    Float,
    /// A boolean.
    Bool,
    /// An integer, saturated to `i32`.
    Int,
    /// The low 32 bits of an integer.
    LowBits,
    /// The high 32 bits of a 64-bit integer, or else zero.
    HighBits,
}

/// An operation on one scalar.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[allow(missing_docs)] // each does what Rust's operation of that name does
pub enum Unary {
    Neg,
    Abs,
    Not,
    ToFloat,
    ToInt,
    Exp,
    Ln,
    Log2,
    Sqrt,
    Tanh,
    Sin,
    Cos,
    Floor,
    Recip,
    Atan,
    Erf,
    /// The same float, with no derivative.
    Detach,
}

/// An operation on two scalars of one kind. Integer `Div` and `Rem` give 0 for a zero divisor.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[allow(missing_docs)] // each does what Rust's wrapping operation of that name does
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Rem,
    Min,
    Max,
    /// Of floats: `a < b ? b : a`. Unlike `Max`, it passes on a NaN in its first operand.
    ClampMin,
    /// Of floats: `a > b ? b : a`.
    ClampMax,
    Pow,
    And,
    Or,
    Xor,
    Shl,
    Shr,
    ShrUnsigned,
    Lt,
    Le,
    Eq,
}

impl Binary {
    /// Whether the result is a boolean whatever the operands are.
    pub fn compares(self) -> bool {
        matches!(self, Self::Lt | Self::Le | Self::Eq)
    }
}

/// One step of an expression.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Node {
    /// A value that the kernel supplies.
    Leaf(Leaf),
    /// An integer literal.
    Int(i32),
    /// The bits of an `f64` literal.
    Float(u64),
    /// A boolean literal.
    Bool(bool),
    /// A slot of [`Params::ints`](super::Params::ints).
    IntParam(usize),
    /// A slot of [`Params::floats`](super::Params::floats).
    FloatParam(usize),
    /// An element of a captured tensor.
    Load {
        /// The capture's number.
        capture: usize,
        /// What is made of the element.
        part: Part,
        /// One for each axis; clamped to it.
        indices: Vec<Id>,
    },
    /// An operation on one node.
    Unary(Unary, Id),
    /// An operation on two nodes.
    Binary(Binary, Id, Id),
    /// The second node where the first holds, and else the third.
    Select(Id, Id, Id),
    /// The sum of a float node over so many values of [`Leaf::Index`], in a loop. Loops do not nest: a sum inside the
    /// node does not see this one's index.
    Sum(u32, Id),
}

impl Node {
    /// A float literal.
    pub fn float(value: f64) -> Self {
        Self::Float(value.to_bits())
    }

    /// The nodes that this one reads.
    pub fn operands(&self) -> Vec<Id> {
        match *self {
            Self::Load { ref indices, .. } => indices.clone(),
            Self::Unary(_, a) | Self::Sum(_, a) => vec![a],
            Self::Binary(_, a, b) => vec![a, b],
            Self::Select(when, then, otherwise) => vec![when, then, otherwise],
            _ => Vec::new(),
        }
    }

    /// The same step on other operands.
    pub fn map_operands(self, mut map: impl FnMut(Id) -> Id) -> Self {
        match self {
            Self::Load { capture, part, indices } => {
                Self::Load { capture, part, indices: indices.into_iter().map(map).collect() }
            }
            Self::Unary(op, a) => Self::Unary(op, map(a)),
            Self::Binary(op, a, b) => Self::Binary(op, map(a), map(b)),
            Self::Select(when, then, otherwise) => Self::Select(map(when), map(then), map(otherwise)),
            Self::Sum(count, term) => Self::Sum(count, map(term)),
            leaf => leaf,
        }
    }
}

/// The set of leaves that a node varies with.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Depends(u8);

impl Depends {
    /// The same throughout a call.
    pub const NOTHING: Self = Self(0);
    /// On the batch entry.
    pub const BATCH: Self = Self(1);
    /// On the query head.
    pub const HEAD: Self = Self(2);
    /// On the query.
    pub const QUERY: Self = Self(4);
    /// On the key.
    pub const KEY: Self = Self(8);
    /// On the difference of query and key.
    pub const DISTANCE: Self = Self(16);
    /// On the dot product.
    pub const SCORE: Self = Self(32);
    /// On the index of a sum, so that it has a value only inside that loop.
    pub const INDEX: Self = Self(64);

    /// Whether the two sets meet.
    pub fn on(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    /// The leaves that vary from score to score of a tile.
    pub(crate) fn within_tile(self) -> Self {
        Self(self.0 & !(Self::BATCH | Self::HEAD | Self::INDEX).0)
    }
}

impl BitOr for Depends {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// A set of expressions that share their common parts.
#[derive(Clone, Default)]
pub struct Graph {
    nodes: Vec<Node>,
    facts: Vec<(Kind, Depends)>,
    known: HashMap<Node, Id>,
}

impl Graph {
    /// Adds a node, or finds its twin.
    pub fn add(&mut self, node: Node) -> Id {
        if let Some(distance) = self.as_distance(&node) {
            return distance;
        }
        if let Some(&id) = self.known.get(&node) {
            return id;
        }
        let id = Id(self.nodes.len() as u32);
        self.facts.push((self.kind_of(&node), self.depends_of(&node)));
        self.known.insert(node.clone(), id);
        self.nodes.push(node);
        id
    }

    /// Adds an operation on one node.
    pub fn unary(&mut self, op: Unary, a: Id) -> Id {
        self.add(Node::Unary(op, a))
    }

    /// Adds an operation on two nodes.
    pub fn binary(&mut self, op: Binary, a: Id, b: Id) -> Id {
        self.add(Node::Binary(op, a, b))
    }

    /// Restates `q - kv`, `position - kv` and their opposites by the distance, so that what follows is known to be
    /// constant along a diagonal.
    fn as_distance(&mut self, node: &Node) -> Option<Id> {
        let &Node::Binary(Binary::Sub, a, b) = node else {
            return None;
        };
        let leaves = match (self.node(a), self.node(b)) {
            (Node::Leaf(Leaf::Query), Node::Leaf(Leaf::Key)) => [Leaf::Distance, Leaf::Offset],
            (Node::Leaf(Leaf::Key), Node::Leaf(Leaf::Query)) => [Leaf::Offset, Leaf::Distance],
            (_, Node::Leaf(Leaf::Key)) if self.is_position(a) => return Some(self.add(Node::Leaf(Leaf::Distance))),
            (Node::Leaf(Leaf::Key), _) if self.is_position(b) => {
                let distance = self.add(Node::Leaf(Leaf::Distance));
                return Some(self.unary(Unary::Neg, distance));
            }
            _ => return None,
        };
        let [a, b] = leaves.map(|leaf| self.add(Node::Leaf(leaf)));
        Some(self.binary(Binary::Sub, a, b))
    }

    fn is_position(&self, id: Id) -> bool {
        matches!(*self.node(id), Node::Binary(Binary::Add, query, offset)
            if [self.node(query), self.node(offset)] == [&Node::Leaf(Leaf::Query), &Node::Leaf(Leaf::Offset)])
    }

    fn kind_of(&self, node: &Node) -> Kind {
        match *node {
            Node::Leaf(Leaf::Score)
            | Node::Float(_)
            | Node::FloatParam(_)
            | Node::Sum(..)
            | Node::Load { part: Part::Float, .. }
            | Node::Unary(Unary::ToFloat, _) => Kind::Float,
            Node::Bool(_) | Node::Load { part: Part::Bool, .. } => Kind::Bool,
            Node::Binary(op, ..) if op.compares() => Kind::Bool,
            Node::Leaf(_) | Node::Int(_) | Node::IntParam(_) | Node::Load { .. } | Node::Unary(Unary::ToInt, _) => {
                Kind::Int
            }
            Node::Unary(_, a) | Node::Binary(_, a, _) | Node::Select(_, a, _) => self.kind(a),
        }
    }

    fn depends_of(&self, node: &Node) -> Depends {
        match node {
            Node::Leaf(Leaf::Score) => Depends::SCORE,
            Node::Leaf(Leaf::Batch | Leaf::FirstQuery | Leaf::FirstKey) => Depends::BATCH,
            Node::Leaf(Leaf::Head) => Depends::HEAD,
            Node::Leaf(Leaf::Query) => Depends::QUERY,
            Node::Leaf(Leaf::Key) => Depends::KEY,
            Node::Leaf(Leaf::Distance) => Depends::DISTANCE,
            Node::Leaf(Leaf::Index(_)) => Depends::INDEX,
            &Node::Sum(_, term) => Depends(self.depends(term).0 & !Depends::INDEX.0),
            _ => node.operands().into_iter().fold(Depends::NOTHING, |all, operand| all | self.depends(operand)),
        }
    }

    /// The step that `id` names.
    pub fn node(&self, id: Id) -> &Node {
        &self.nodes[id.index()]
    }

    /// The type of a node.
    pub fn kind(&self, id: Id) -> Kind {
        self.facts[id.index()].0
    }

    /// What a node varies with.
    pub fn depends(&self, id: Id) -> Depends {
        self.facts[id.index()].1
    }

    /// The terms of the sum in whose loop a node lies, if it does.
    pub fn loop_count(&self, id: Id) -> Option<u32> {
        match self.node(id) {
            &Node::Leaf(Leaf::Index(count)) => Some(count),
            _ if !self.depends(id).on(Depends::INDEX) => None,
            node => node.operands().into_iter().find_map(|operand| self.loop_count(operand)),
        }
    }

    /// The number of nodes.
    pub fn size(&self) -> usize {
        self.nodes.len()
    }

    /// The nodes that `roots` are made of, operands first.
    pub fn reachable(&self, roots: impl IntoIterator<Item = Id>) -> Vec<Id> {
        let mut live = vec![false; self.nodes.len()];
        roots.into_iter().for_each(|root| live[root.index()] = true);
        for index in (0..live.len()).rev() {
            if live[index] {
                self.nodes[index].operands().into_iter().for_each(|operand| live[operand.index()] = true);
            }
        }
        (0..live.len() as u32).map(Id).filter(|id| live[id.index()]).collect()
    }
}

impl PartialEq for Graph {
    fn eq(&self, other: &Self) -> bool {
        self.nodes == other.nodes
    }
}

impl Eq for Graph {}

impl Hash for Graph {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.nodes.hash(state);
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.nodes.fmt(f)
    }
}
