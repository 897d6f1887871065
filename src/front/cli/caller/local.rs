//! Runs commands on a gateway in this process.

use std::{error::Error, sync::Arc, time::Duration};

use bmahs_device::{Context, Progress, async_trait};
use bmahs_gateway::{
    Gateway,
    owner::Owner,
    registry::TypeFilter,
    session::{CallArgs, CallTarget, Intent, Session, SessionOptions},
    wait::{self, EventFilter},
};
use bmahs_protocol::{Failure, Fields, Hello, Operation, Token};
use bmahs_source::ContextExt;

use super::{Caller, CallerOptions, EventBatch, options::LeaseFate};
use crate::{
    front::cli::{AGENT, CommandEnv, approval},
    tools::{DeviceFilter, describe_entry},
};

/// One wait for events lasts this long at most.
const EVENT_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct LocalCaller {
    gateway: Arc<Gateway>,
    session: Arc<Session>,
    options: CallerOptions,
}

impl LocalCaller {
    pub fn start(mut env: CommandEnv, options: CallerOptions) -> Result<Self, Box<dyn Error>> {
        let config = &mut env.config;
        config.auto_occupy = true;
        config.auto_occupy_ttl = options.ttl.unwrap_or(config.auto_occupy_ttl).min(config.max_lease);
        config.call_timeout = options.timeout.unwrap_or(config.call_timeout);
        let session_options = SessionOptions {
            search: options.search_timeout,
            wait: options.wait,
            is_given_tokens: options.token.is_some(),
            approver: approval::at_terminal(),
            ..SessionOptions::default()
        };
        let gateway = env.start()?;
        let session = Owner::new(&gateway, AGENT, session_options).session;
        Ok(Self { gateway, session, options })
    }
}

#[async_trait(?Send)]
impl Caller for LocalCaller {
    fn context(&self, progress: Progress) -> Context {
        let mut context = self.session.context(progress);
        // This runs as the gateway's own user, who could as well delete its files.
        context.scope_mut().is_operator = true;
        context
    }

    async fn call(&self, device: &str, action: &str, args: CallArgs<'_>, context: &Context) -> Fields {
        let session = &self.session;
        let handle = match session.resolve(device, context).await {
            Ok(handle) => handle,
            Err(failure) => return session.record_refusal(device, action, args, failure).into_fields(),
        };
        let users_token = self.options.token.as_ref();
        if let Some(token) = users_token {
            session.take_back(&handle, token.clone());
        }
        let mut result =
            session.call(CallTarget::Resolved(&handle), action, args, Intent::Any, context).await.into_fields();

        let is_to_keep = self.options.keeps_lease(action) && !context.cancel.is_cancelled();
        let fate = |held: &Token| LeaseFate::of(is_to_keep, Some(held) == users_token);
        // Closing the session releases any lease that is not handed over here.
        if let Some(token) = session.hand_over(&handle, |held| fate(held) != LeaseFate::Released)
            && fate(&token) == LeaseFate::HandedOver
        {
            result.insert("token".into(), token.expose().into());
        }
        result
    }

    async fn describe(&self, device: &str, context: &Context) -> Result<Hello, Failure> {
        let handle = self.session.resolve(device, context).await?;
        context.cancel.run_until_cancelled(self.gateway.directory.identify(&handle.id)).await;
        let hello = handle.hello(&context.cancel).await?;
        let policy = &self.session.policy;
        let mut operations = Vec::new();
        for operation in hello.operations.iter().filter(|operation| policy.offers(&hello, &operation.name)) {
            operations.push(Operation { read_only: policy.is_read_only(&handle.id, operation), ..operation.clone() });
        }
        Ok(Hello { operations: operations.into(), ..(*hello).clone() })
    }

    async fn wait_for_discovery(&self) {
        self.session.settled().await;
        self.gateway.discovery.statics_tried().await;
        if self.gateway.config.discovery {
            std::future::pending::<()>().await;
        }
        self.gateway.discovery.all_found().await;
    }

    async fn devices(&self, types: &str) -> Result<Vec<Fields>, Failure> {
        let registry = self.gateway.registry();
        let entries = DeviceFilter::new(types, "").apply(&self.session, &registry);
        Ok(entries.into_iter().map(|entry| describe_entry(&self.session, entry)).collect())
    }

    async fn events(&self, types: &str, devices: &[String], cursor: &str) -> Result<EventBatch, Failure> {
        let wanted = EventFilter { devices: devices.into(), types: TypeFilter::new(types), ..EventFilter::default() };
        let context = self.context(Progress::default());
        let page = wait::events(&self.session, &wanted, Some(cursor), EVENT_TIMEOUT, &context).await?;
        Ok(EventBatch { events: page.events, cursor: page.cursor })
    }

    async fn close(&self) {
        self.session.close().await;
        self.gateway.stop().await;
    }
}
