//! Finds import circles, for `cargo xtask layers`.
//!
//! A module counts together with the modules inside it. So an import of `b::y` by `a::x` is an
//! import of `b` by `a`, and a module and its own children may import from each other.

use std::collections::{BTreeMap, BTreeSet};

use super::{modules::Modules, table::Table};

/// One line for each import that is part of a circle.
pub fn problems(modules: &Modules, table: &Table) -> Vec<String> {
    // The graph's nodes are modules, and an edge joins two *siblings*, which have the same parent.
    // An import of `p::b::y` by `p::a::x` is an edge from `p::a` to `p::b`. Each edge keeps its
    // first import, to name in the message.
    let mut edges = BTreeMap::new();
    for import in modules.imports() {
        // The table of layers lists these two modules apart. Imports between such modules must go
        // down the layers, which already rules out a circle.
        if table.separates(import.from, import.to) {
            continue;
        }
        // There is no difference if one module is inside the other, and such an import is allowed.
        let first_difference = import.from.iter().zip(import.to).position(|(from, to)| from != to);
        if let Some(depth) = first_difference {
            let siblings = (&import.from[..=depth], &import.to[..=depth]);
            edges.entry(siblings).or_insert(import.description);
        }
    }
    // An edge can be on a circle only if one edge leads to it and another leads on from it. Drop
    // all other edges, again and again. What remains is on a circle, or between two circles.
    loop {
        let importers: BTreeSet<_> = edges.keys().map(|(from, _)| *from).collect();
        let imported: BTreeSet<_> = edges.keys().map(|(_, to)| *to).collect();
        let count_before = edges.len();
        edges.retain(|(from, to), _| imported.contains(from) && importers.contains(to));
        if edges.len() == count_before {
            break;
        }
    }
    edges.into_values().map(|import| format!("{import}, which is part of a circle")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_circle_is_found_through_a_parents_re_exports() {
        let parent = ("p", "pub use self::{a::A, b::B}; pub struct Own;");
        let a = ("p/a", "use super::B;");
        let table = Table::parse("# Layers\n| 1 | `p/` | |", "# Layers").unwrap();

        let no_circle = Modules::of(&[parent, a, ("p/b", "use super::Own;")]);
        assert_eq!(problems(&no_circle, &table), [""; 0]);

        let circle = Modules::of(&[parent, a, ("p/b", "use super::A;")]);
        assert_eq!(
            problems(&circle, &table),
            [
                "p/a.rs imports crate::p::B, which is part of a circle",
                "p/b.rs imports crate::p::A, which is part of a circle"
            ]
        );
    }

    #[test]
    fn subfolders_that_the_table_lists_do_not_count_as_one_module() {
        let modules = Modules::of(&[
            ("p/high", "use crate::middle::A;"),
            ("middle", "use crate::p::low::B;"),
            ("p/low", ""),
        ]);
        assert_eq!(problems(&modules, &Table::default()).len(), 2);

        let page = "# Layers\n| 1 | `p/low/` | |\n| 2 | `middle` | |\n| 3 | `p/high/` | |";
        assert_eq!(problems(&modules, &Table::parse(page, "# Layers").unwrap()), [""; 0]);
    }
}
