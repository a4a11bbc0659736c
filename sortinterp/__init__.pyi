from .models.agent import Agent as Agent
from .models.configs import agent_config as agent_config
from .models.reference import reference_agent as reference_agent
from .tasks.permutations import permutations as permutations
from .version import __version__ as __version__
from .workflows.loading import load as load
