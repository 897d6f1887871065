//! Adding a rule. Whatever can be checked is checked now, while its maker is there to be told.

use std::{collections::BTreeMap, io, sync::Arc};

use bmahs_device::{Context, random_hex};
use bmahs_protocol::{Failure, Fields, GatewayReason, Repair};
use tokio::time::sleep;

use super::{
    MAX_RULES, Role, RuleInfo, Rules, clock,
    rule::{KnownDevice, Maker, Rule, RuleState, StoredCall, When},
    runner::LASTING_LOCK,
    storage_failure,
    store::Writer,
    trigger,
};
use crate::{
    audit,
    batch::{BatchStep, MAX_BATCH},
    directory::DeviceHandle,
    failures,
    gateway::STORED_POLL_INTERVAL,
    history::Description,
    session::{PlannedCall, Session, commit},
    text::{self, fold},
};

const MAX_NAME_CHARS: usize = 60;
/// Every gateway keeps every rule in memory.
const MAX_CALLS_BYTES: usize = 128 << 10;

pub struct NewRule {
    pub name: String,
    /// This is empty for a scene.
    pub when: Fields,
    pub calls: Vec<BatchStep>,
}

pub struct AddedRule {
    pub rule: RuleInfo,
    /// These sentences say what the maker should pass on, such as that the condition already holds.
    pub notes: Vec<String>,
    pub repairs: Vec<Repair>,
    pub called_devices: Vec<String>,
}

impl Rules {
    pub async fn add(&self, session: &Session, new: NewRule, context: &Context) -> Result<AddedRule, Failure> {
        session.check_pause(context.asked)?;
        let name = check_name(&new.name)?;
        let had_folder = self.snapshot().await?.has_folder();
        let replaced = self.check_room(session, &name, context).await?;
        let now = self.now();
        let mut when = When::parse(&new.when, &clock::in_zone(now.moment.date, &now.zone))?;
        if !now.knows_date && matches!(when, When::At(_) | When::Cron(_)) {
            return Err(Failure::bad_arg("This machine does not know the date yet. Try again later.").retryable(true));
        }
        trigger::check(session, &mut when, context).await?;

        let mut repairs = Vec::new();
        let (devices, mut calls) = check_calls(session, &new.calls, &mut repairs, context).await?;
        // Whoever runs a scene is asked then, so that one approval does not become a key for good.
        if when != When::Scene {
            approve(session, &when.describe(&now.zone), &devices, &mut calls, context).await?;
        }

        let called = calls.iter().map(|call| call.device.as_str());
        let devices = Arc::new(describe_devices(session, called.chain(when.watched_device()))?);
        let maker = Maker::of(session, &self.options, context);
        let id = random_hex::<8>();
        let state = RuleState::default();
        let mut rule = Rule { id, name, when, calls: calls.into(), devices, maker, added: now.moment, state };
        rule.state.next = first_run(&rule, &now.zone)?;
        session.with_owner_check(context.clone()).last_check.check()?;
        session.check_pause(context.asked)?;
        commit(context);
        let saved = rule.clone();
        self.store.write(move |writer| insert(writer, saved, replaced)).await.map_err(storage_failure)??;

        self.wake_runner().await;
        let mut notes = trigger::notes(session, &rule.when).await;
        if session.config().real_state.is_some() {
            notes.push("This is a demo, so the rule ends with it.".to_owned());
        } else if rule.when != When::Scene {
            notes.extend(self.note_on_runner(had_folder).await.map(str::to_owned));
        }
        let called_devices = rule.called_devices().into_iter().map(str::to_owned).collect();
        let rule = RuleInfo::new(&rule, &self.now());
        self.audit(session, "add", &rule, context);
        Ok(AddedRule { rule, notes, repairs, called_devices })
    }

    /// Refuses before anyone is asked to approve. Returns the id of a rule of this name that is over, and makes way.
    async fn check_room(&self, session: &Session, name: &str, context: &Context) -> Result<Option<String>, Failure> {
        let snapshot = self.snapshot().await?;
        let Some(namesake) = snapshot.rules.values().find(|rule| fold(&rule.name) == fold(name)) else {
            let has_room = snapshot.rules.len() < MAX_RULES || snapshot.rules.values().any(|rule| rule.is_finished());
            return if has_room { Ok(None) } else { Err(too_many()) };
        };
        if (namesake.is_finished() || namesake.state.is_off) && Self::may_see(session, namesake, context) {
            Ok(Some(namesake.id.clone()))
        } else {
            Err(name_taken())
        }
    }

    /// Returns a warning unless a gateway runs that outlasts its clients.
    async fn note_on_runner(&self, had_folder: bool) -> Option<&'static str> {
        if self.options.role == Role::Lasting {
            return None;
        }
        if !had_folder {
            // A lasting gateway shows itself only once it has noticed the folder.
            sleep(STORED_POLL_INTERVAL * 2).await;
        }
        if self.store.is_locked(LASTING_LOCK) {
            None
        } else if self.options.role == Role::WithClient {
            Some("It runs only while this client is open. To keep a gateway running: `bmahs-mcp service install`.")
        } else {
            Some("It runs only while a gateway does. To keep one running: `bmahs-mcp service install`.")
        }
    }
}

/// The name becomes part of an agent id, which devices, logs and spreadsheets show.
fn check_name(name: &str) -> Result<String, Failure> {
    let name = name.split_whitespace().collect::<Vec<_>>().join(" ");
    let is_plain = text::plain(&name) == name && !name.contains("--") && !fold(&name).is_empty();
    if is_plain && (1..=MAX_NAME_CHARS).contains(&name.chars().count()) {
        Ok(name)
    } else {
        Err(Failure::bad_arg(format!(
            "A rule needs a `name` of up to {MAX_NAME_CHARS} plain characters, without `--`."
        )))
    }
}

/// Takes each call along the path as far as its approval, and returns it with its device.
async fn check_calls(
    session: &Session,
    steps: &[BatchStep],
    repairs: &mut Vec<Repair>,
    context: &Context,
) -> Result<(Vec<DeviceHandle>, Vec<StoredCall>), Failure> {
    if !(1..=MAX_BATCH).contains(&steps.len()) {
        return Err(Failure::bad_arg(format!("A rule has from 1 to {MAX_BATCH} calls, not {}.", steps.len())));
    }
    if steps.iter().map(|step| text::json_len(&step.args)).sum::<usize>() > MAX_CALLS_BYTES {
        return Err(Failure::bad_arg(format!("A rule's arguments may take {} KiB at most.", MAX_CALLS_BYTES >> 10)));
    }
    let mut devices = Vec::new();
    let mut calls = Vec::new();
    for (index, step) in steps.iter().enumerate() {
        let locate = |failure: Failure| Failure { message: format!("calls[{index}]: {}", failure.message), ..failure };
        let device = session.resolve(&step.device, context).await.map_err(locate)?;
        calls.push(check_call(session, &device, step, repairs, context).await.map_err(locate)?);
        devices.push(device);
    }
    Ok((devices, calls))
}

async fn check_call(
    session: &Session,
    device: &DeviceHandle,
    step: &BatchStep,
    repairs: &mut Vec<Repair>,
    context: &Context,
) -> Result<StoredCall, Failure> {
    let checked = session.check_call(device, &step.action, &step.args, context).await?;
    if checked.needs_approval && !session.policy.needs_approval(&device.id, &step.action) {
        let message = "This needs a person's approval at each call, so it cannot be part of a rule.";
        return Err(Failure::gateway(GatewayReason::Approval, message));
    }
    repairs.extend(checked.repairs);
    let peripheral_ids = session.policy.settings().devices.peripheral_ids();
    let redacted = audit::without_secrets(peripheral_ids, &device.id, checked.args.clone(), device.secrets());
    Ok(StoredCall {
        device: device.id.to_string(),
        action: step.action.clone(),
        redacted_args: (redacted != checked.args).then_some(redacted),
        args: checked.args,
        subject: checked.subject,
        is_approved: false,
    })
}

/// Asks once about all the calls that need approval, and marks them.
async fn approve(
    session: &Session,
    when: &str,
    devices: &[DeviceHandle],
    calls: &mut [StoredCall],
    context: &Context,
) -> Result<(), Failure> {
    let mut planned = Vec::new();
    for (device, call) in devices.iter().zip(calls) {
        call.is_approved = session.policy.needs_approval(&device.id, &call.action);
        if call.is_approved {
            planned.push(PlannedCall { device, action: &call.action, args: &call.args });
        }
    }
    if planned.is_empty() {
        return Ok(());
    }
    let mut question = session.question_about(&planned);
    let terms = format!("\nThis is not for now, but for a rule that will not ask again. It runs {when}.");
    question.text += &terms;
    question.description += &terms;
    session.ask(&question, &session.with_owner_check(context.clone())).await
}

fn describe_devices<'a>(
    session: &Session,
    ids: impl Iterator<Item = &'a str>,
) -> Result<BTreeMap<String, KnownDevice>, Failure> {
    let mut devices = BTreeMap::new();
    for id in ids {
        let found = session
            .registry()
            .get(id)
            .and_then(|entry| Some((entry.hello.clone()?, entry.secrets(), entry.device.clone())));
        let (hello, secrets, local_device) =
            found.ok_or_else(|| failures::unreachable(format!("{id} has just left")))?;
        let Description { names, actions, .. } = Description::new(&hello, &secrets, local_device.as_ref());
        devices.insert(id.to_owned(), KnownDevice { names, actions });
    }
    Ok(devices)
}

fn first_run(rule: &Rule, zone: &jiff::tz::TimeZone) -> Result<Option<i64>, Failure> {
    match rule.when {
        When::Timer(delay) => Ok(Some(rule.added.date + delay)),
        When::At(date) => Ok(Some(date)),
        When::Cron(_) => match rule.next_in_schedule(rule.added.date, zone) {
            Some(next) => Ok(Some(next)),
            None => Err(Failure::bad_arg("No date fits that schedule.")),
        },
        _ => Ok(None),
    }
}

/// Saves a new rule, unless another process has taken its name or the last room meanwhile.
fn insert(writer: &mut Writer<'_>, rule: Rule, replaced: Option<String>) -> io::Result<Result<(), Failure>> {
    let rules = &writer.snapshot.rules;
    let name = fold(&rule.name);
    let mut surplus: Option<&Arc<Rule>> = rules.values().find(|other| fold(&other.name) == name);
    if surplus.is_some_and(|namesake| Some(&namesake.id) != replaced.as_ref()) {
        return Ok(Err(name_taken()));
    }
    if surplus.is_none() && rules.len() >= MAX_RULES {
        surplus = rules.values().filter(|other| other.is_finished()).min_by_key(|other| other.added.date);
        if surplus.is_none() {
            return Ok(Err(too_many()));
        }
    }
    if let Some(id) = surplus.map(|other| other.id.clone()) {
        writer.remove(&id)?;
    }
    writer.save(rule).map(Ok)
}

fn name_taken() -> Failure {
    Failure::bad_arg("There is a rule of that name already. Cancel it first, or choose another name.")
}

fn too_many() -> Failure {
    Failure::bad_arg(format!("There are {MAX_RULES} rules, which is the limit. Cancel one first."))
}
