//! Whose rights a rule has, and who may know of it.

use std::{sync::Arc, time::Duration};

use bmahs_device::{Context, LastCheck, async_trait};
use bmahs_protocol::{Failure, Fields};
use bmahs_source::{Actor, Approver, ProposedCall, Question, Verdict};

use super::{
    RulesOptions,
    rule::{KnownDevice, Maker, Rule, StoredCall},
};
use crate::{
    config::{Config, Glob, Setting},
    failures,
    gateway::Gateway,
    look,
    owner::Owner,
    policy::{Policy, Rights},
    session::{Session, SessionOptions},
};

/// Looks up the tokens with which makers came.
pub trait Credentials: Send + Sync {
    /// Returns the rights that a token has now. Fails with [`failures::revoked`] only if it is certain to be gone.
    fn rights(&self, credential_id: &str) -> Result<Rights, Failure>;
}

/// Answers for the person who approved some of a rule's calls when it was added.
struct StoredApproval(Arc<[StoredCall]>);

impl Maker {
    pub fn of(session: &Session, options: &RulesOptions, context: &Context) -> Self {
        let settings = session.policy.settings();
        let texts = |globs: &[Glob]| globs.iter().map(|glob| glob.as_str().to_owned()).collect();
        Self {
            agent_id: session.owner.to_string(),
            actor: Actor::clone(session.actor(context)),
            credential_id: session.options().credential_id.clone(),
            settings_origin: options.settings_origin.clone(),
            allow: texts(&settings.tool_allow),
            deny: texts(&settings.tool_deny),
        }
    }

    /// Returns the rights that the maker has at this moment.
    pub fn rights(&self, options: &RulesOptions) -> Result<Rights, Failure> {
        let mut rights = match &self.credential_id {
            Some(id) => options.credentials.rights(id)?,
            None => Rights::default(),
        };
        // Settings of the same origin hold as they are now, so that the operator can also loosen them.
        if self.settings_origin != options.settings_origin {
            let globs = |texts: &[String]| Vec::<Glob>::from_items(texts.to_vec()).map_err(failures::unreachable);
            rights.deny.extend(globs(&self.deny)?);
            if rights.allow.is_empty() {
                rights.allow = globs(&self.allow)?;
            }
        }
        Ok(rights)
    }
}

impl Rule {
    /// Opens the session of one run. Its controls wait for `wait` if someone else holds their device.
    pub fn open_session(
        &self,
        gateway: &Arc<Gateway>,
        options: &Arc<RulesOptions>,
        wait: Duration,
    ) -> Result<Arc<Session>, Failure> {
        let rights = self.maker.rights(options)?;
        let maker = self.maker.clone();
        let options = options.clone();
        let rights_at_start = rights.clone();
        let credential = LastCheck::new(move || {
            if maker.rights(&options)? != rights_at_start {
                return Err(failures::unreachable("the rights of the rule's maker have just changed"));
            }
            Ok(())
        });
        // Nobody is there to occupy a device for the rule.
        let config = Config { auto_occupy: true, ..Config::clone(&gateway.config) };
        let session_options = SessionOptions {
            config: Some(Arc::new(config)),
            wait,
            actor: self.actor(),
            rights,
            credential,
            approver: Some(Arc::new(StoredApproval(self.calls.clone()))),
            ..SessionOptions::default()
        };
        Ok(Owner::new(gateway, &self.agent_id(), session_options).session)
    }

    /// Returns true if the owner could have made this rule, and so may see, run and cancel it.
    pub fn is_within_rights_of(&self, session: &Session) -> bool {
        self.when.watched_device().is_none_or(|id| self.may_be_watched_by(session, id))
            && self.calls.iter().all(|call| self.may_be_called_by(session, call))
    }

    /// Returns true if the owner may learn the values and events of the rule's device `id`, even while that is away.
    pub fn may_be_watched_by(&self, session: &Session, id: &str) -> bool {
        if let Some(entry) = session.registry().get(id)
            && entry.hello.is_some()
        {
            return look::may_see_values(session, entry);
        }
        let Some(known) = self.devices.get(id) else { return false };
        let policy = known.policy_for(session);
        let actions = || known.actions.iter().map(String::as_str);
        policy.sees(id, actions()) && policy.may_read(id, actions())
    }

    fn may_be_called_by(&self, session: &Session, call: &StoredCall) -> bool {
        let StoredCall { device, action, subject, .. } = call;
        if subject.as_ref().is_some_and(|subject| !session.policy.permits(subject, action)) {
            return false;
        }
        if let Some(entry) = session.registry().get(device)
            && let Some(hello) = &entry.hello
        {
            return session.sees(entry) && session.policy.offers(hello, action);
        }
        let Some(known) = self.devices.get(device) else { return false };
        let policy = known.policy_for(session);
        !policy.rights.read_only && policy.permits(device, action) && policy.sees(device, [action.as_str()])
    }
}

impl KnownDevice {
    /// Returns the owner's policy, with whatever restricts the device under its own name.
    fn policy_for(&self, session: &Session) -> Policy {
        session.policy.for_device_named(self.names.first().map_or("", String::as_str))
    }
}

#[async_trait]
impl Approver for StoredApproval {
    async fn ask(&self, question: &Question) -> Verdict {
        let is_approved =
            |asked: &ProposedCall| self.0.iter().any(|call| call.approves(&asked.device, &asked.action, &asked.args));
        if question.calls.iter().all(is_approved) { Verdict::Approved } else { Verdict::Unanswered }
    }
}

impl StoredCall {
    fn approves(&self, device: &str, action: &str, args: &Fields) -> bool {
        self.is_approved && self.device == device && self.action == action && self.args == *args
    }
}

impl std::fmt::Debug for StoredApproval {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("StoredApproval")
    }
}
