//! A graph together with the scalars and tensors that it refers to.

use super::{Capture, Expression};
use crate::AttentionError;
use burn_flash_attention_kernels::{
    Arrangement,
    rule::{Binary, Graph, Id, Leaf, Node, Params, Rule},
};
use std::{collections::HashMap, sync::Arc};

/// Burn's autodiff nodes have a fixed number of parents.
pub(crate) const MAX_CAPTURES: usize = 16;
/// These travel in a kernel's parameters, of which CUDA allows 4 KiB.
const MAX_PARAMS: usize = 256;
/// A rule of this size takes up to a minute to compile.
const MAX_OPERATIONS: usize = 1024;

/// A graph under construction.
#[derive(Debug, Clone, Default)]
pub(crate) struct Builder {
    graph: Graph,
    params: Params,
    captures: Vec<Arc<Capture>>,
    /// The first mistake. Constructors of rules cannot fail, so it waits for the call.
    fault: Option<AttentionError>,
    /// Leaves that are known to be zero. Without them, a token's row is the same in every batch entry.
    zeros: &'static [Leaf],
    /// What is added to each of these leaves.
    shifts: HashMap<Leaf, Expression>,
    shifted: HashMap<Leaf, Id>,
}

/// The rule of one call.
pub(crate) struct Program {
    pub rule: Arc<Rule>,
    pub params: Params,
    pub captures: Vec<Arc<Capture>>,
}

impl Program {
    /// The numbers of the captures that a gradient would flow to.
    pub fn learned(&self) -> impl Iterator<Item = usize> {
        (0..self.captures.len())
            .filter(|&number| self.rule.is_differentiable_in(number) && self.captures[number].is_tracked())
    }
}

impl Builder {
    pub fn for_call(arrangement: Arrangement) -> Self {
        let zeros: &[Leaf] = match arrangement {
            Arrangement::Dense => &[Leaf::FirstQuery, Leaf::FirstKey],
            Arrangement::Packed(_) => &[],
            Arrangement::Cached(_) => &[Leaf::FirstKey],
        };
        Self { zeros, ..Self::default() }
    }

    /// For a call that has only a part of a sequence. The rules that are imported see the positions of the whole.
    pub fn shifting(self, shifts: impl IntoIterator<Item = (Leaf, Expression)>) -> Self {
        Self { shifts: shifts.into_iter().collect(), ..self }
    }

    pub fn shift(&self, leaf: Leaf) -> Option<&Expression> {
        self.shifts.get(&leaf)
    }

    fn leaf(&mut self, leaf: Leaf) -> Id {
        let own = self.add(Node::Leaf(leaf));
        if let Some(shift) = self.shift(leaf).filter(|_| !self.shifted.contains_key(&leaf)).cloned() {
            let shift = self.import(&shift, None);
            self.shifted.insert(leaf, self.graph.binary(Binary::Add, own, shift));
        }
        self.shifted.get(&leaf).copied().unwrap_or(own)
    }

    fn is_zero(&self, id: Id) -> bool {
        matches!(self.node(id), Node::Leaf(leaf) if self.zeros.contains(leaf))
    }

    pub fn add(&mut self, node: Node) -> Id {
        self.graph.add(node)
    }

    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    pub fn node(&self, id: Id) -> &Node {
        self.graph.node(id)
    }

    /// Equal values get slots of their own, or else the kernel would depend on the values.
    pub fn int_param(&mut self, value: i32) -> Id {
        self.params.ints.push(value);
        self.add(Node::IntParam(self.params.ints.len() - 1))
    }

    pub fn float_param(&mut self, value: f64) -> Id {
        self.params.floats.push(value);
        self.add(Node::FloatParam(self.params.floats.len() - 1))
    }

    /// The number of a capture, which is added if it is new.
    pub fn capture(&mut self, capture: &Arc<Capture>) -> usize {
        self.captures.iter().position(|known| Arc::ptr_eq(known, capture)).unwrap_or_else(|| {
            self.captures.push(capture.clone());
            self.captures.len() - 1
        })
    }

    pub fn report(&mut self, fault: AttentionError) {
        self.fault.get_or_insert(fault);
    }

    /// Copies what `expression` needs, with `score` in place of its score if that is given.
    pub fn import(&mut self, expression: &Expression, score: Option<Id>) -> Id {
        let (source, root) = expression.parts();
        if let Some(fault) = &source.fault {
            self.report(fault.clone());
        }
        let mut copies = HashMap::new();
        for id in source.graph.reachable([root]) {
            let copy = match (source.node(id).clone().map_operands(|operand| copies[&operand]), score) {
                (Node::Leaf(Leaf::Score), Some(score)) => score,
                (Node::Leaf(leaf), _) => self.leaf(leaf),
                (Node::Binary(Binary::Add, row, start), _) if self.is_zero(start) => row,
                (Node::IntParam(slot), _) => self.int_param(source.params.ints[slot]),
                (Node::FloatParam(slot), _) => self.float_param(source.params.floats[slot]),
                (Node::Load { capture, part, indices }, _) => {
                    let capture = self.capture(&source.captures[capture]);
                    self.add(Node::Load { capture, part, indices })
                }
                (node, _) => self.add(node),
            };
            copies.insert(id, copy);
        }
        copies[&root]
    }

    /// Puts the graph under the roots that `rule` names. Dropout's `retain` counts towards no limit,
    /// and its seed becomes the last capture.
    pub fn finish(mut self, rule: Rule, retain: Option<&Expression>) -> Result<Program, AttentionError> {
        if let Some(fault) = self.fault {
            return Err(fault);
        }
        if self.captures.len() > MAX_CAPTURES {
            return Err(AttentionError::TooManyCaptures { count: self.captures.len(), limit: MAX_CAPTURES });
        }
        let sizes = [
            ("`param` values", self.params.ints.len() + self.params.floats.len(), MAX_PARAMS),
            ("operations", self.graph.size(), MAX_OPERATIONS),
        ];
        if let Some((what, count, limit)) = sizes.into_iter().find(|(_, count, limit)| count > limit) {
            return Err(AttentionError::RuleTooLarge { what, count, limit });
        }
        let retain = retain.map(|retain| self.import(retain, None));
        Ok(Program {
            rule: Arc::new(Rule { graph: self.graph, retain, ..rule }),
            params: self.params,
            captures: self.captures,
        })
    }
}
