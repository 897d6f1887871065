//! Checks the operator's rules against the devices that were found.

use bmahs_gateway::{
    Gateway,
    policy::unmatched::{Known, Unmatched},
};

use super::{Cause, Finding, Severity, Topic};
use crate::access::token_rights;

/// Names each rule and table that matches nothing. The caller lowers `severity` if some devices were not looked for.
pub fn check(gateway: &Gateway, severity: Severity) -> Vec<Finding> {
    let (hellos, own_names) = gateway.described();
    let settings = gateway.settings().borrow().clone();
    let known = Known::new(&settings, &own_names, &hellos);
    let mut unmatched = known.in_settings();
    // Tokens that cannot be read are reported with the state.
    for (name, rights) in gateway.config.state().and_then(|folder| token_rights(&folder)).unwrap_or_default() {
        unmatched.extend(known.in_token(&name, &rights));
    }
    let finding = |rule: &Unmatched| match rule {
        Unmatched::Pattern { is_general: true, .. } => Topic::Rules.note(Cause::UnmatchedRule, rule),
        _ => Topic::Rules.with_severity(severity, Cause::UnmatchedRule, rule),
    };
    unmatched.iter().map(finding).collect()
}
