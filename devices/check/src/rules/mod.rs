//! The rules, one file for each group. A file declares its points, and judges them.

pub mod announces;
pub mod bonjour;
pub mod changes;
pub mod confirmation;
pub mod description;
pub mod discovery;
pub mod envelope;
pub mod errors;
pub mod exclusive;
pub mod last_wins;
pub mod lifecycle;
pub mod media;
pub mod methods;
pub mod privacy;
pub mod screen;
pub mod status;

mod declarations;
mod endpoints;
mod join;
mod security;

use crate::point::Point;

/// The titles of the rules D1, D2 and so on, in that order.
pub const TITLES: [&str; 24] = [
    "Identity",
    "Announces",
    "Start-up and heartbeat",
    "Answers to queries",
    "Changes are made known",
    "Goodbye",
    "Bonjour",
    "Hello",
    "Envelope",
    "Common methods",
    "Methods and arguments",
    "Errors",
    "Security boundary",
    "Advice on use",
    "State",
    "Last-wins occupancy",
    "Exclusive occupancy",
    "Connections",
    "Secrets",
    "Confirmation",
    "Screen",
    "Media endpoints",
    "Media sessions",
    "LAN only",
];

pub fn points() -> impl Iterator<Item = &'static Point> {
    let groups = [
        description::POINTS,
        declarations::POINTS,
        security::POINTS,
        discovery::POINTS,
        announces::POINTS,
        bonjour::POINTS,
        envelope::POINTS,
        errors::POINTS,
        status::POINTS,
        exclusive::POINTS,
        last_wins::POINTS,
        changes::POINTS,
        methods::POINTS,
        confirmation::POINTS,
        privacy::POINTS,
        screen::POINTS,
        endpoints::POINTS,
        media::POINTS,
        join::POINTS,
        lifecycle::POINTS,
    ];
    groups.into_iter().flatten().copied()
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_rule_has_points_with_distinct_names_and_a_row_in_the_manual() {
        let manual = include_str!("../../../../docs/check.md");
        for (number, title) in (1..).zip(TITLES) {
            let names: Vec<_> = points().filter(|point| point.rule == number).map(|point| point.name).collect();
            assert!(!names.is_empty() && names.len() == HashSet::<&&str>::from_iter(&names).len(), "D{number}");
            assert!(manual.contains(&format!("| D{number} | {title} |")), "D{number}");
        }
        assert!(points().all(|point| (1..=TITLES.len()).contains(&point.rule.into())));
    }
}
