//! Changing what is stored of a device, and what an agent's change has to pass first.
//!
//! Rules go by names and rooms, so a label could give its author a right. Three things prevent that. A change that
//! affects any rule which this process can see needs the operator's approval. Without approval, a label never satisfies
//! a rule that allows. And the label that it replaced goes on satisfying those that restrict.

use std::sync::Arc;

use bmahs_device::{Context, async_trait};
use bmahs_protocol::{Code, Failure, GatewayReason, Outcome, fields};
use bmahs_source::{ContextExt, Labels, ProposedCall};

use super::{CallReport, Session, approval_needed_meanwhile, commit};
use crate::{
    change::{DeviceChange, Edit, LabelChange},
    config::{
        LiveConfig,
        stored::{Author, Label, StoredDevice, StoredDevices},
    },
    failures,
    policy::{
        LABEL, READ,
        affected::{AffectedRule, Relabelling},
    },
    text,
};

/// An agent cannot label one more device once this many have stored settings.
const MAX_STORED_DEVICES: usize = 2000;
/// A device keeps this many former names, and as many rooms. A further change needs approval, which drops them.
const MAX_FORMER_TEXTS: usize = 16;

/// What a change would do, by the settings of one moment.
#[derive(PartialEq)]
struct Review {
    /// This is the change without the parts that an agent asked for and that hold already.
    change: DeviceChange,
    affected_rules: Vec<AffectedRule>,
}

impl Session {
    /// Gives a device a name, a room or a note. It ends in the audit trail, whatever refuses it.
    pub async fn label(&self, device: &str, change: LabelChange, context: &Context) -> CallReport {
        let change = DeviceChange::from(change);
        let id = match self.resolve(device, context).await {
            Ok(device) => device.id,
            Err(failure) => return self.record(device, LABEL, change.to_fields(), Err(failure)),
        };
        let args = change.to_fields();
        let outcome = self.label_resolved(&id, change, context).await;
        CallReport { device: Some(id.clone()), ..self.record(&id, LABEL, args, outcome) }
    }

    async fn label_resolved(&self, id: &str, change: DeviceChange, context: &Context) -> Outcome {
        let owned_id = id.to_owned();
        let context = self.with_check(context.clone(), move |session| session.check_permitted(&owned_id, LABEL));
        self.change_device(id, change, &context).await?;

        let settings = self.policy.settings();
        let devices = &settings.devices;
        let mut labels = fields! { "name": devices.name(id), "room": devices.room(id), "note": devices.note(id) };
        labels.retain(|_, text| !text.is_null());
        Ok(labels)
    }

    /// Stores a change and puts it in force. Returns the rules that begin or cease to cover the device.
    pub(crate) async fn change_device(
        &self,
        id: &str,
        change: DeviceChange,
        context: &Context,
    ) -> Result<Vec<AffectedRule>, Failure> {
        let change = change.checked()?;
        let is_operator = self.is_operator(context);
        let mut context = self.with_owner_check(context.clone());
        if !is_operator {
            let owned_id = id.to_owned();
            let asked = context.asked;
            context = self.with_check(context, move |session| session.check_agent_may_label(&owned_id, asked));
        }
        if change.name.text().is_some() {
            // A gateway that has just started does not know yet what the other devices are called.
            self.settled().await;
        }
        self.gateway.update_from_stored().await;
        context.last_check.check()?;

        let stored = self.policy.settings().devices.all_stored().clone();
        let review = self.review(id, &change, &stored, is_operator)?;
        if !is_operator && let Some(name) = review.change.name.text() {
            self.check_no_absent_device_is_called(name, id).await?;
        }
        let author = if is_operator { Author::Operator } else { self.approve_label(id, &review, &context).await? };
        commit(&context);

        let session = self.this.upgrade().ok_or_else(failures::cancelled)?;
        let id = id.to_owned();
        let saving = self.gateway.update_stored(move |stored| {
            // Another process, or the operator, may have changed things while a person was being asked.
            context.last_check.check()?;
            let latest = session.review(&id, &change, stored, is_operator)?;
            if !is_operator && latest.affected_rules.iter().any(|rule| !review.affected_rules.contains(rule)) {
                return Err(approval_needed_meanwhile());
            }
            stored.put(&id, latest.change.applied_to(stored.devices.get(&id), author));
            Ok(latest.affected_rules)
        });
        saving.await.map_err(failures::unsaved)?
    }

    /// Refuses the id or name of another device in the history. Whoever used it would mean that one, and move this one.
    async fn check_no_absent_device_is_called(&self, name: &str, id: &str) -> Result<(), Failure> {
        let wanted = text::fold(name);
        for (other, description) in self.gateway.directory.history.devices().await? {
            let is_called_so = text::fold(&other) == wanted || text::fold(description.name()) == wanted;
            if is_called_so && *other != *id {
                return Err(name_taken(name, None));
            }
        }
        Ok(())
    }

    /// Drops all that is stored of a device, unless that would give someone a right. Only the operator may ask for this.
    /// Returns the rules that cease to allow something on it.
    pub(crate) async fn drop_stored(&self, id: &str, context: &Context) -> Result<Vec<AffectedRule>, Failure> {
        self.gateway.update_from_stored().await;
        let settings = self.policy.settings();
        let Some(stored) = settings.devices.stored(id) else { return Ok(Vec::new()) };
        let unlabelled = DeviceChange { name: Edit::Remove, room: Edit::Remove, ..DeviceChange::default() };
        let affected_rules = self.affected_rules(id, &unlabelled, &settings);
        check_no_limit_is_lifted(id, stored, &affected_rules)?;
        let last_check = self.with_owner_check(context.clone()).last_check;
        let id = id.to_owned();
        let dropping = self.gateway.update_stored(move |stored| {
            last_check.check()?;
            stored.devices.remove(&id);
            Ok(affected_rules)
        });
        dropping.await.map_err(failures::unsaved)?
    }

    /// Returns true for the console, and for a command that runs as the gateway's own user.
    pub(crate) fn is_operator(&self, context: &Context) -> bool {
        self.options.is_operator || context.scope().is_operator
    }

    fn check_agent_may_label(&self, id: &str, asked: tokio::time::Instant) -> Result<(), Failure> {
        if self.policy.rights.read_only || self.policy.is_denied(id, LABEL) {
            return Err(failures::forbidden(LABEL));
        }
        self.check_pause(asked)
    }

    /// Works out what `change` would do to the `stored` settings, and refuses it if this owner may not make it.
    fn review(
        &self,
        id: &str,
        change: &DeviceChange,
        stored: &StoredDevices,
        is_operator: bool,
    ) -> Result<Review, Failure> {
        let mut settings = LiveConfig::clone(&self.policy.settings());
        settings.devices.set_stored(Arc::new(stored.clone()));
        let change = if is_operator { change.clone() } else { agents_change(id, change, &settings)? };
        // The operator may hide a neighbour's device in order to use its name.
        if let Some(name) = change.name.text()
            && let Some(other) = self.policy.other_device_called(&settings.devices, name, id, !is_operator)
        {
            // An agent may have no right to know of that device.
            return Err(name_taken(name, is_operator.then_some(&other)));
        }

        let mut affected_rules = self.affected_rules(id, &change, &settings);
        let unapproved = change.applied_to(stored.devices.get(id), Author::Agent);
        if !is_operator && unapproved.name.former.len().max(unapproved.room.former.len()) > MAX_FORMER_TEXTS {
            affected_rules.push(AffectedRule::Unknown("the device has been labelled anew too often"));
        }
        Ok(Review { change, affected_rules })
    }

    /// Returns the rules that would be affected if the operator made or approved the change.
    fn affected_rules(&self, id: &str, change: &DeviceChange, settings: &LiveConfig) -> Vec<AffectedRule> {
        if change.name.is_keep() && change.room.is_keep() {
            return Vec::new();
        }
        let mut stored = StoredDevices::clone(settings.devices.all_stored());
        stored.put(id, change.applied_to(stored.devices.get(id), Author::Operator));
        let mut after = settings.devices.clone();
        after.set_stored(Arc::new(stored));

        let own_names = self.registry().own_names.clone();
        let actions = self.possible_actions(id, settings);
        let relabelling = Relabelling::new(settings, &after, &own_names, id, &actions);
        let mut affected = relabelling.in_settings();
        match self.gateway.token_rights() {
            Ok(tokens) => {
                for (name, rights) in &tokens {
                    affected.extend(relabelling.in_token(name, rights));
                }
            }
            Err(_) => affected.push(AffectedRule::Unknown("the tokens cannot be read")),
        }
        affected
    }

    /// Returns the actions that a call could run on the device. For a peripheral, those of the adapter are among them.
    fn possible_actions(&self, id: &str, settings: &LiveConfig) -> Vec<String> {
        let peripheral_ids = settings.devices.peripheral_ids();
        let registry = self.registry();
        let mut entries = Vec::from_iter(registry.get(id));
        if peripheral_ids.is_peripheral(id) {
            entries.extend(registry.described_after(0).filter(|entry| peripheral_ids.is_adapter(entry.id())));
        }
        let mut actions = vec![LABEL.to_owned(), READ.to_owned()];
        for hello in entries.iter().filter_map(|entry| entry.hello.as_ref()) {
            actions.extend(hello.operations.iter().map(|operation| operation.name.clone()));
        }
        actions
    }

    /// Asks for whatever approval an agent's change needs. Returns who then counts as its author.
    async fn approve_label(&self, id: &str, review: &Review, context: &Context) -> Result<Author, Failure> {
        let affects_rights = !review.affected_rules.is_empty();
        if !affects_rights && !self.policy.needs_approval(id, LABEL) {
            return Ok(Author::Agent);
        }
        let args = review.change.to_fields();
        let name = self.name_for_question(id);
        let line = format!("{LABEL:?} on {id} ({:?}) with {}", text::cut(&name, 80), text::json(&args, false));
        let mut description = text::plain(&line).into_owned();
        let mut call = ProposedCall { device: id.to_owned(), action: LABEL.to_owned(), args, subject: None };
        if !affects_rights {
            self.ask(&self.question(vec![call], &description), context).await?;
            return Ok(Author::Agent);
        }

        let rules = AffectedRule::list(&review.affected_rules);
        description += &format!("\nThis can change who may do what: {}", text::brief(&rules, 1000));
        // An answer that comes with a repeated call must count only for the rules that the person was shown.
        call.args.insert("affects".into(), rules.into());
        // The user of a shared gateway's client must not widen that client's own rights, so only the console is asked.
        let operator = self.options.approver.clone().or_else(|| context.approver().clone());
        match self.ask(&self.question(vec![call], &description), &context.clone().with_approver(operator)).await {
            Ok(()) => Ok(Author::ApprovedAgent),
            Err(failure) if failure.gateway_reason() == Some(GatewayReason::Approval) => Err(Failure::gateway(
                GatewayReason::Approval,
                "Rules go by names and rooms, and this label would change who may do what. The operator has not \
                 approved it, so nothing has changed. They can set it with `bmahs-mcp device set`.",
            )),
            Err(failure) => Err(failure),
        }
    }
}

#[async_trait]
impl Labels for Session {
    async fn give_name(&self, id: &str, name: &str, context: &Context) -> Result<(), Failure> {
        if let Some(in_file) = self.policy.settings().devices.name_in_file(id)
            && in_file != name
        {
            let message = format!("The configuration file names this device {in_file:?}. Change its `name` there.");
            return Err(Failure::new(Code::Denied, message));
        }
        let change = DeviceChange { name: Edit::Set(name.to_owned()), ..DeviceChange::default() };
        match self.change_device(id, change, context).await {
            Ok(_) => Ok(()),
            // The failure goes back through a device, whose own reasons replace the gateway's.
            Err(failure) if failure.gateway_reason() == Some(GatewayReason::Approval) => {
                Err(Failure::new(Code::Denied, failure.message))
            }
            Err(failure) => Err(failure),
        }
    }

    async fn forget(&self, id: &str, context: &Context) -> Result<(), Failure> {
        if self.is_operator(context) {
            self.drop_stored(id, context).await?;
            return Ok(());
        }
        self.gateway.update_from_stored().await;
        let settings = self.policy.settings();
        let is_set_up = settings.devices.stored(id).is_some_and(StoredDevice::has_operator_settings);
        if is_set_up || settings.devices.name_in_file(id).is_some() {
            let message = "The operator named this device or set it up, so only the operator can forget it.";
            return Err(Failure::new(Code::Denied, message));
        }
        // Its labels stay, so that it escapes no rule by being added again.
        Ok(())
    }
}

fn name_taken(name: &str, owner: Option<&str>) -> Failure {
    let which = owner.map(|id| format!(", {id}")).unwrap_or_default();
    Failure::new(Code::Denied, format!("{name:?} already selects another device{which}. Choose another name."))
}

/// Refuses to forget a device that is hidden, or restricted by its labels. It would come back without those limits.
fn check_no_limit_is_lifted(id: &str, stored: &StoredDevice, affected: &[AffectedRule]) -> Result<(), Failure> {
    let mut reasons = Vec::new();
    let mut flags = Vec::new();
    if stored.hidden {
        reasons.push("It would no longer be hidden.".to_owned());
        flags.push("--no-hidden");
    }
    let lifted: Vec<_> = affected.iter().filter(|rule| rule.may_restrict()).cloned().collect();
    if !lifted.is_empty() {
        reasons.push(format!("These would no longer hold for it: {}.", AffectedRule::list(&lifted)));
        for (flag, label) in [("--no-name", &stored.name), ("--no-room", &stored.room)] {
            if *label != Label::default() {
                flags.push(flag);
            }
        }
    }
    if flags.is_empty() {
        return Ok(());
    }
    let message = format!(
        "The device was not forgotten, because that would lift a limit on it. {} If you mean that, first run \
         `bmahs-mcp device set {id} {}`.",
        reasons.join(" "),
        flags.join(" ")
    );
    Err(Failure::new(Code::Denied, message))
}

/// Returns an agent's change without the parts that hold already. It refuses one that would undo the operator's word.
fn agents_change(id: &str, change: &DeviceChange, settings: &LiveConfig) -> Result<DeviceChange, Failure> {
    let devices = &settings.devices;
    if devices.stored(id).is_none() && devices.all_stored().devices.len() >= MAX_STORED_DEVICES {
        let message = format!("{MAX_STORED_DEVICES} devices have labels. Only the operator can label more.");
        return Err(Failure::new(Code::Denied, message));
    }
    let stored = devices.stored(id).cloned().unwrap_or_default();
    let table = devices.get(id).cloned().unwrap_or_default();
    let labels = LabelChange {
        name: agents_edit("name", &change.name, devices.name_in_file(id), &stored.name)?,
        room: agents_edit("room", &change.room, table.room.as_deref(), &stored.room)?,
        note: agents_edit("note", &change.note, table.note.as_deref(), &stored.note)?,
    };
    Ok(labels.into())
}

fn agents_edit(
    what: &str,
    edit: &Edit<String>,
    in_file: Option<&str>,
    stored: &Label,
) -> Result<Edit<String>, Failure> {
    let present = in_file.or(stored.text.as_deref());
    let is_operators = in_file.is_some() || stored.is_operators();
    // An agent's own text is given again, since a rule that allows by it may have come and need the approval.
    let is_settled = is_operators || present.is_none() || stored.author == Author::ApprovedAgent;
    if edit.is_keep() || (is_settled && edit.text() == present) {
        return Ok(Edit::Keep);
    }
    if is_operators {
        let present = present.unwrap_or_default();
        let message =
            format!("The operator gave this device the {what} {present:?}, so only the operator can change it.");
        return Err(Failure::new(Code::Denied, message));
    }
    Ok(edit.clone())
}
