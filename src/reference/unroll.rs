//! Writing a rule's sums out, since Burn's ops have no loop.

use crate::rule::Program;
use burn_flash_attention_kernels::rule::{Binary, Graph, Id, Leaf, Node, Rule};
use std::{collections::HashMap, sync::Arc};

/// The same program, with an addition for each term of each sum.
pub(crate) fn unrolled(program: &Program) -> Program {
    let Rule { graph: source, score, keep, key_limit, sink, retain, .. } = &*program.rule;
    let (mut graph, mut copies) = (Graph::default(), HashMap::<Id, Id>::new());
    for id in source.reachable([score, keep, key_limit, sink, retain].into_iter().flatten().copied()) {
        let copy = match *source.node(id) {
            Node::Sum(count, term) => {
                let mut body = source.reachable([term]);
                body.retain(|&id| source.loop_count(id) == Some(count));
                (0..count as i32).fold(graph.add(Node::float(0.0)), |total, index| {
                    for &id in &body {
                        let node = match source.node(id).clone() {
                            Node::Leaf(Leaf::Index(_)) => Node::Int(index),
                            node => node.map_operands(|operand| copies[&operand]),
                        };
                        copies.insert(id, graph.add(node));
                    }
                    graph.binary(Binary::Add, total, copies[&term])
                })
            }
            _ if source.loop_count(id).is_some() => continue,
            ref node => graph.add(node.clone().map_operands(|operand| copies[&operand])),
        };
        copies.insert(id, copy);
    }
    let [score, keep, key_limit, sink, retain] =
        [score, keep, key_limit, sink, retain].map(|root| root.map(|id| copies[&id]));
    let rule = Arc::new(Rule { graph, score, keep, key_limit, sink, retain, ..Rule::default() });
    Program { rule, params: program.params.clone(), captures: program.captures.clone() }
}
