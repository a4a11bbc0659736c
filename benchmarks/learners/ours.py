"""Our two engines, through the calls that users make."""

from sortinterp.models.configs import agent_architecture
from sortinterp.training.ppo.driver import train_agent, train_population
from sortinterp.training.ppo.runs import plan_run


class Kernel:
    def __init__(self, length, width, seed):
        self.agent = train_agent(agent_architecture(length, width), 0, seed=seed)

    def train(self, updates):
        self.agent = train_agent(self.agent, self.agent.training.steps + 1024 * updates, progress=False)
        return 1024 * updates

    def act(self, tokens):
        return self.agent.act(tokens)


class Population:
    """64 agents in one batch on the torch engine. Each call starts afresh."""

    def __init__(self, length, width, seed):
        self.shape, self.seeds = agent_architecture(length, width), range(seed, seed + 64)

    def train(self, updates):
        runs = [plan_run(self.shape, 1024 * updates, seed=seed, engine="torch") for seed in self.seeds]
        self.agent = train_population(runs)[0]
        return 64 * 1024 * updates

    def act(self, tokens):
        return self.agent.act(tokens)
