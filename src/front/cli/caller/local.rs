//! Commands on a gateway in this process.

use std::{error::Error, sync::Arc, time::Duration};

use bmahs_device::{Context, Progress, async_trait};
use bmahs_protocol::{Failure, Fields, Hello, Operation, common};
use bmahs_source::ContextExt;

use super::{Caller, Hold};
use crate::{
    front::cli::{AGENT, Setup, approval},
    registry::TypeFilter,
    session::{Args, Intent, Session, SessionOptions, Target},
    tools::{Filter, describe_entry},
    wait::{self, Wanted},
};

/// One wait for events.
const ROUND: Duration = Duration::from_secs(30);

pub(super) struct Local {
    session: Arc<Session>,
    hold: Hold,
}

impl Local {
    pub fn start(mut setup: Setup, hold: Hold) -> Result<Self, Box<dyn Error>> {
        let config = &mut setup.config;
        config.auto_occupy = true;
        config.auto_occupy_ttl = hold.ttl.unwrap_or(config.auto_occupy_ttl).min(config.max_lease);
        config.call_timeout = hold.timeout.unwrap_or(config.call_timeout);
        let (wait, is_given_tokens) = (Duration::from_secs(hold.wait.into()), hold.token.is_some());
        let terms = SessionOptions { search: hold.search, wait, is_given_tokens, ..approval::terms() };
        Ok(Self { session: Session::new(&setup.start()?, AGENT, terms), hold })
    }
}

#[async_trait(?Send)]
impl Caller for Local {
    fn context(&self, progress: Progress) -> Context {
        let mut context = self.session.context(progress);
        // This runs as the gateway's own user, who could as well delete its files.
        context.scope_mut().is_operator = true;
        context
    }

    async fn call(&self, device: &str, action: &str, args: Args<'_>, context: &Context) -> Fields {
        let (session, token) = (&self.session, self.hold.token.as_ref());
        let peer = match session.resolve(device, context).await {
            Ok(peer) => peer,
            Err(failure) => return session.record_refusal(device, action, args, failure).into_fields(),
        };
        if let Some(token) = token {
            session.take_back(&peer, token.clone());
        }
        let mut fields = session.call(Target::Resolved(&peer), action, args, Intent::Any, context).await.into_fields();
        // A lease that the user brought stays theirs. One that replaced it, because it had ended, does not.
        let is_asked_for = (self.hold.keep || action == common::OCCUPY) && !context.cancel.is_cancelled();
        let kept = session.hand_over(&peer, |held| is_asked_for || Some(held) == token);
        fields.extend(kept.filter(|_| is_asked_for).map(|token| ("token".to_owned(), token.expose().into())));
        fields
    }

    async fn menu(&self, device: &str, context: &Context) -> Result<Hello, Failure> {
        let (peer, policy) = (self.session.resolve(device, context).await?, &self.session.policy);
        context.cancel.run_until_cancelled(self.session.gateway.directory.identify(&peer.id)).await;
        let hello = peer.hello(&context.cancel).await?;
        let offered = hello.operations.iter().filter(|operation| policy.offers(&hello, &operation.name));
        let marked = offered
            .map(|operation| Operation { read_only: policy.is_read_only(&peer.id, operation), ..operation.clone() });
        Ok(Hello { operations: marked.collect(), ..(*hello).clone() })
    }

    async fn listen(&self) {
        self.session.settled().await;
        self.session.gateway.discovery.statics_tried().await;
        if self.session.gateway.config.discovery {
            std::future::pending().await
        }
        self.session.gateway.discovery.all_found().await;
    }

    async fn devices(&self, kinds: &str) -> Result<Vec<Fields>, Failure> {
        let (session, registry) = (&self.session, self.session.gateway.registry());
        Ok(Filter::new(kinds, "")
            .apply(session, &registry)
            .into_iter()
            .map(|entry| describe_entry(session, entry))
            .collect())
    }

    async fn events(&self, kinds: &str, devices: &[String], cursor: &str) -> Result<(Vec<Fields>, String), Failure> {
        let wanted = Wanted { devices: devices.into(), types: TypeFilter::new(kinds), ..Wanted::default() };
        let page =
            wait::events(&self.session, &wanted, Some(cursor), ROUND, &self.context(Progress::default())).await?;
        Ok((page.events, page.cursor))
    }

    async fn close(&self) {
        self.session.close().await;
        self.session.gateway.stop().await;
    }
}
