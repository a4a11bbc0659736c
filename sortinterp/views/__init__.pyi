from .attention_views import attention as attention
from .attention_views import attention_matrix as attention_matrix
from .attention_views import episode as episode
from .base import View as View
from .exploring import explorer as explorer
from .figures import Figure as Figure
from .observations import attention_by_token as attention_by_token
from .observations import last_row as last_row
